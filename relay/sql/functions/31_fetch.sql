-- How a relay reads. Nothing here writes or locks a row. docs/architecture.md explains the cursor and the floors.

-- The lowest number that a message can have if its transaction was open at the relay's last fetch and has
-- ended since; null if none has. `beyond` stands for the transactions too young for that snapshot to list.
CREATE OR REPLACE FUNCTION relay.late_floor(seen pg_snapshot, xids xid8[], floors bigint[], beyond bigint)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    now pg_snapshot := pg_current_snapshot();
    floor bigint := CASE WHEN pg_snapshot_xmax(now) > pg_snapshot_xmax(seen) THEN beyond END;
BEGIN
    FOR i IN 1 .. cardinality(xids) LOOP
        IF pg_visible_in_snapshot(xids[i], now) THEN
            floor := least(floor, floors[i]);
        END IF;
    END LOOP;
    RETURN floor;
END $$;

CREATE OR REPLACE FUNCTION relay.last_seq() RETURNS bigint LANGUAGE sql
RETURN coalesce(pg_sequence_last_value('relay.seq'), 0);

-- Returns once the sequence has left `last_seq`, or at the timeout. Given the snapshot of a fetch, it waits on
-- until a transaction that may hold a message has ended.
-- This stands in for LISTEN: NOTIFY would make every sender's commit take a cluster-wide lock.
-- The longer it has been quiet, the less often it looks.
CREATE OR REPLACE FUNCTION relay.wait(
    last_seq bigint, quiet float8, timeout float8,
    seen pg_snapshot DEFAULT NULL, xids xid8[] DEFAULT '{}', floors bigint[] DEFAULT '{}', beyond bigint DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := clock_timestamp();
    waited float8;
    slept text;
BEGIN
    LOOP
        waited := date_part('epoch', clock_timestamp() - started);
        EXIT WHEN waited >= timeout OR CASE WHEN seen IS NULL THEN relay.last_seq() <> last_seq
                                            ELSE relay.late_floor(seen, xids, floors, beyond) < relay.last_seq() END;
        slept := pg_sleep(least(greatest((quiet + waited - 0.5) / 100, 0.0009), 0.03, timeout - waited));
    END LOOP;
END $$;

-- Up to `most` messages of one queue: those due for a retry if `first` is null, and otherwise those from `first` on
-- that the relay has not met. It aims at `budget` bytes, and exceeds three times that only for a single message.
-- Plan: one range of outbox_due, or of the primary key.
CREATE OR REPLACE FUNCTION relay.read_page(
    queue text, lanes bigint, most integer, budget bigint,
    first bigint DEFAULT NULL, cursor bigint DEFAULT NULL, last bigint DEFAULT NULL, seen pg_snapshot DEFAULT NULL,
    held text[] DEFAULT '{}'
) RETURNS relay.page LANGUAGE plpgsql STABLE AS $$
DECLARE
    page relay.page;
    -- A running sum of sizes would copy every row. So a large row is first left unread, and if there was one, the
    -- sizes say how many rows fit, and the page is read again.
    largest bigint := 3 * budget / most;
BEGIN
    LOOP
        SELECT CASE WHEN max(size) > largest THEN NULL ELSE read_page.queue END,
               CASE WHEN count(*) = most THEN max(seq) ELSE last END,
               array_agg(seq) FILTER (WHERE failed), coalesce(sum(size), 0), array_agg(seq), array_agg(textsend(key)),
               array_agg(coalesce(json_send(payload), payload_bytes)) FILTER (WHERE size <= largest),
               string_agg(id::text, ' '),
               CASE WHEN count(headers) > 0
                   THEN string_agg(coalesce(headers::text, '{}'), ',') FILTER (WHERE size <= largest) END,
               array_agg(size), array_agg(date_part('epoch', created_at))
        INTO page
        FROM (
            (SELECT o.seq, o.key, o.payload, o.payload_bytes, o.id, o.headers, o.size, o.created_at,
                    o.due_at IS NOT NULL AS failed
             FROM relay.outbox o
             WHERE first IS NOT NULL AND o.queue = read_page.queue AND o.stage = 'push' AND o.seq BETWEEN first AND last
               AND (o.seq > cursor OR NOT pg_visible_in_snapshot(o.xid, seen))
               AND (o.due_at IS NULL OR o.key IS NOT NULL) AND relay.in_lanes(o.key, o.seq, lanes)
               AND (cardinality(held) = 0 OR (o.key IN (SELECT unnest(held))) IS NOT TRUE)
             ORDER BY o.seq LIMIT most)
            UNION ALL
            (SELECT o.seq, o.key, o.payload, o.payload_bytes, o.id, o.headers, o.size, o.created_at, false
             FROM relay.outbox o
             WHERE first IS NULL AND o.queue = read_page.queue AND o.stage = 'push'
               AND o.due_at <= statement_timestamp() AND relay.in_lanes(o.key, o.seq, lanes)
             ORDER BY o.due_at, o.seq LIMIT most)
        ) found;
        IF page.queue IS NOT NULL THEN
            RETURN page;
        END IF;
        SELECT greatest(1, count(*)), 2147483647 INTO most, largest
        FROM (SELECT sum(size) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM unnest(page.sizes) size) running
        WHERE total <= 3 * budget;
    END LOOP;
END $$;

-- True for a queue that a relay must leave alone for now.
CREATE OR REPLACE FUNCTION relay.is_closed(queue text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN relay.is_paused(queue) OR EXISTS (SELECT FROM relay.queues WHERE name = queue);
END $$;

-- A relay that is frozen while its rows are being sent would hold a lock that DDL, and every sender queued
-- behind that DDL, waits for. The setting ends with the statement, so it is safe behind a pooler.
CREATE OR REPLACE FUNCTION relay.drop_if_frozen() RETURNS text LANGUAGE sql
RETURN set_config('tcp_user_timeout', '5000', true);

-- The next messages of each queue, in the order given, until the budget is spent. STABLE, so all of it sees
-- one snapshot. The first row has a null queue and describes that snapshot; there is none if the relay has lost
-- its membership. A queue with nothing new has no row, and a closed one has null `bytes`.
CREATE OR REPLACE FUNCTION relay.fetch(
    me uuid, queues text[], cursors bigint[], lanes bigint[], limits integer[], held_queues text[], held_keys text[],
    most integer, budget bigint, seen pg_snapshot, xids xid8[], floors bigint[], beyond bigint
) RETURNS SETOF relay.page LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- In this order: a transaction that gets an id from next_xid on can only take numbers above last_seq.
    last_seq bigint := relay.last_seq();
    next_xid bigint := relay.next_xid();
    late bigint := relay.late_floor(seen, xids, floors, beyond);
    guard text := relay.drop_if_frozen();
    active record;
    page relay.page;
BEGIN
    IF NOT relay.is_member(me) THEN
        RETURN;
    END IF;
    page.reached := last_seq;
    page.seqs := ARRAY[next_xid, late];
    page.headers := pg_current_snapshot();
    RETURN NEXT page;

    FOR active IN
        SELECT q.*, first.seq AS first FROM unnest(queues, cursors, lanes, limits) q (name, cursor, lanes, rows), LATERAL (
            SELECT o.seq FROM relay.outbox o
            WHERE o.queue = q.name AND o.stage = 'push' AND o.seq > least(q.cursor, late)
              AND (o.seq > q.cursor OR NOT pg_visible_in_snapshot(o.xid, seen))
            ORDER BY o.seq LIMIT 1) first
    LOOP
        page := NULL;
        page.queue := active.name;
        page.reached := active.first - 1;
        IF relay.is_closed(active.name) THEN
            NULL;
        ELSIF most <= 0 OR budget <= 0 THEN
            page.bytes := 0;
        ELSE
            -- The range is bounded, so one fetch never walks over millions of held rows.
            page := relay.read_page(
                active.name, active.lanes, least(most, active.rows), budget, active.first, active.cursor,
                least(last_seq, greatest(active.first, active.cursor)
                                + CASE WHEN active.name = ANY (held_queues) THEN 100000 ELSE 2000000 END),
                seen, ARRAY(SELECT key FROM unnest(held_queues, held_keys) h (queue, key) WHERE queue = active.name));
            most := most - coalesce(cardinality(page.seqs), 0);
            budget := budget - page.bytes;
        END IF;
        RETURN NEXT page;
    END LOOP;
END $$;

-- Both in one trip. The fetch takes its snapshot after the wait.
CREATE OR REPLACE FUNCTION relay.wait_and_fetch(
    quiet float8, timeout float8,
    me uuid, queues text[], cursors bigint[], lanes bigint[], limits integer[], held_queues text[], held_keys text[],
    most integer, budget bigint, seen pg_snapshot, xids xid8[], floors bigint[], beyond bigint
) RETURNS SETOF relay.page LANGUAGE plpgsql AS $$
BEGIN
    PERFORM relay.wait(NULL, quiet, timeout, seen, xids, floors, beyond);
    RETURN QUERY SELECT * FROM relay.fetch(
        me, queues, cursors, lanes, limits, held_queues, held_keys, most, budget, seen, xids, floors, beyond);
END $$;

-- Failed messages whose retry is due. Each was the first of its key when it failed, so it can go at any time.
CREATE OR REPLACE FUNCTION relay.fetch_retries(queues text[], lanes bigint[], most integer, budget bigint)
RETURNS SETOF relay.page LANGUAGE plpgsql STABLE AS $$
DECLARE
    guard text := relay.drop_if_frozen();
    active record;
    page relay.page;
BEGIN
    FOR active IN
        SELECT q.* FROM unnest(queues, lanes) q (name, lanes), LATERAL (
            SELECT FROM relay.outbox o WHERE o.queue = q.name AND o.stage = 'push' AND o.due_at <= statement_timestamp()
            ORDER BY o.due_at, o.seq LIMIT 1) first
    LOOP
        CONTINUE WHEN relay.is_closed(active.name);
        page := relay.read_page(active.name, active.lanes, most, budget);
        RETURN NEXT page;
        budget := budget - page.bytes;
        EXIT WHEN budget <= 0;
    END LOOP;
END $$;

-- Of these messages, those that no longer wait as failed: delivered, deleted, dead or moved. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.cleared(queues text[], seqs bigint[]) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT h.seq FROM unnest(queues, seqs) h (queue, seq)
    WHERE (SELECT o.due_at FROM relay.outbox o WHERE o.queue = h.queue AND o.stage = 'push' AND o.seq = h.seq) IS NULL;
END $$;

-- For `run --once`: how many messages numbered up to `last` still wait in each open queue, counting to 100,000.
CREATE OR REPLACE FUNCTION relay.remaining(queues text[], last bigint, OUT queue text, OUT count bigint)
RETURNS SETOF record LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT q, n FROM unnest(queues) q, LATERAL (
        SELECT count(*) AS n FROM (
            SELECT FROM relay.outbox o WHERE o.queue = q AND o.stage = 'push' AND o.seq <= last
            ORDER BY o.seq LIMIT 100000) waiting) counted
    WHERE n > 0 AND NOT relay.is_closed(q);
END $$;
