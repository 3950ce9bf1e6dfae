-- How a relay reads. Nothing here writes or locks a row. docs/architecture.md explains the cursor and the late bound.

-- A number below all that a message can have if its transaction was open in the relay's last snapshot and has ended
-- since; null if none has. `young_bound` stands for the transactions too young for that snapshot to list.
CREATE OR REPLACE FUNCTION relay.late_bound(last_snapshot pg_snapshot, open_xids xid8[], bounds bigint[], young_bound bigint)
RETURNS bigint LANGUAGE plpgsql STABLE AS $$
DECLARE
    now pg_snapshot := pg_current_snapshot();
    bound bigint := CASE WHEN pg_snapshot_xmax(now) > pg_snapshot_xmax(last_snapshot) THEN young_bound END;
BEGIN
    FOR i IN 1 .. cardinality(open_xids) LOOP
        IF pg_visible_in_snapshot(open_xids[i], now) THEN
            bound := least(bound, bounds[i]);
        END IF;
    END LOOP;
    RETURN bound;
END $$;

CREATE OR REPLACE FUNCTION relay.last_seq() RETURNS bigint LANGUAGE sql
RETURN coalesce(pg_sequence_last_value('relay.seq'), 0);

-- The two waits below stand in for LISTEN: NOTIFY would make every sender's commit take a cluster-wide lock.
-- This is their sleep between two looks: under a millisecond for the first half second of quiet, and at most 30 ms.
CREATE OR REPLACE FUNCTION relay.nap(quiet float8, at_most float8) RETURNS float8 LANGUAGE sql IMMUTABLE
RETURN least(greatest((quiet - 0.5) / 100, 0.0009), 0.03, at_most);

-- For workers: returns once the sequence has left `last_seq`, or at the timeout.
CREATE OR REPLACE FUNCTION relay.wait(last_seq bigint, quiet float8, timeout float8) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := clock_timestamp();
    waited float8 := 0;
    slept text;
BEGIN
    WHILE waited < timeout AND relay.last_seq() = last_seq LOOP
        slept := pg_sleep(relay.nap(quiet + waited, timeout - waited));
        waited := date_part('epoch', clock_timestamp() - started);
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

-- How many of the first sizes fit in the budget, and their sum. One always does.
CREATE OR REPLACE FUNCTION relay.fit(sizes integer[], budget bigint, OUT count integer, OUT bytes bigint)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    SELECT greatest(count(*), 1), coalesce(max(total), sizes[1]) INTO count, bytes
    FROM (SELECT sum(size) OVER (ROWS UNBOUNDED PRECEDING) AS total FROM unnest(sizes) size) running
    WHERE total <= budget;
END $$;

-- The rows at these addresses as a page. PostgreSQL inlines it, so the payloads are not copied once more.
CREATE OR REPLACE FUNCTION relay.read_page(queue text, reached bigint, rows tid[]) RETURNS SETOF relay.page
LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT read_page.queue, reached, false,
           array_agg(o.seq) FILTER (WHERE o.due_at IS NOT NULL),
           array_agg(o.seq) FILTER (WHERE NOT relay.is_utf8() AND relay.encoding_problem(o) IS NOT NULL),
           array_agg(o.seq), array_agg(relay.readable_bytes(o.key)),
           array_agg(coalesce(
               o.payload_bytes, CASE WHEN relay.is_utf8() THEN json_send(o.payload) ELSE relay.to_utf8(o.payload::text) END)),
           textsend(string_agg(o.id::text, ' ')), array_agg(relay.readable_bytes(o.headers::text)),
           array_agg(o.size), array_agg(date_part('epoch', o.created_at)),
           NULL::text, NULL::bigint, NULL::bigint, NULL::bigint, NULL::integer
    FROM relay.outbox o WHERE o.ctid = ANY (rows);
END;

-- Chooses a queue's next page from the numbers `first` to `last`: messages in these lanes that the relay has not met,
-- and that are neither delivered nor of a held key. Plan: one range of the primary key.
CREATE OR REPLACE FUNCTION relay.choose_page(
    queue text, lanes bigint, held text[], cursor bigint, last_snapshot pg_snapshot, first bigint, last bigint,
    most integer, budget bigint, OUT rows tid[], OUT bytes bigint, OUT reached bigint
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- A range is short where many of its rows may be passed by, so that no one fetch takes long.
    range_past_held_keys CONSTANT bigint := 100000;
    range_past_receipts CONSTANT bigint := 20000;
    plain_range CONSTANT bigint := 2000000;
    delivered int8multirange;
    seqs bigint[];
    sizes integer[];
    fitting integer;
BEGIN
    last := least(last, greatest(first, cursor) + CASE WHEN held = '{}' THEN plain_range ELSE range_past_held_keys END);
    IF EXISTS (SELECT FROM relay.receipts r WHERE r.queue = choose_page.queue AND r.last_seq >= first) THEN
        last := least(last, first + range_past_receipts);
        SELECT range_agg(part) INTO delivered FROM relay.receipts r, unnest(r.seqs) part
        WHERE r.queue = choose_page.queue AND r.last_seq BETWEEN first AND last + 65535 AND r.first_seq <= last;
    END IF;

    SELECT array_agg(ctid), array_agg(seq), array_agg(size), coalesce(sum(size), 0) INTO rows, seqs, sizes, bytes
    FROM (
        SELECT o.ctid, o.seq, o.size FROM relay.outbox o
        WHERE o.queue = choose_page.queue AND o.stage = 'push' AND o.seq BETWEEN first AND last
          AND (o.seq > cursor OR NOT pg_visible_in_snapshot(o.xid, last_snapshot))
          AND relay.in_lanes(o.key, o.seq, lanes)
          AND (o.due_at IS NULL OR o.key IS NOT NULL)  -- one that has failed is read only for the key that it holds
          AND (cardinality(held) = 0 OR (o.key IN (SELECT unnest(held))) IS NOT TRUE)
          AND (o.seq <@ delivered) IS NOT TRUE
        ORDER BY o.seq LIMIT most) found;
    reached := CASE WHEN cardinality(seqs) = most THEN seqs[most] ELSE last END;
    IF bytes > budget THEN
        SELECT * INTO fitting, bytes FROM relay.fit(sizes, budget);
        rows := rows[:fitting];
        reached := seqs[fitting];
    END IF;
END $$;

-- A page for each of the queues that has something new, in the order given, until it has `most` messages or `budget`
-- bytes; then a row that describes the snapshot. `held` has each queue's held keys. STABLE, so all of it sees one
-- snapshot. It returns nothing if what the relay remembers no longer holds: it has lost its membership, or the
-- sequence has fallen behind the stored numbers.
CREATE OR REPLACE FUNCTION relay.fetch(
    me uuid, queues text[], cursors bigint[], lanes bigint[], held jsonb, most integer, budget bigint,
    last_snapshot pg_snapshot, open_xids xid8[], bounds bigint[], young_bound bigint
) RETURNS SETOF relay.page LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- In this order: a transaction that gets an id from next_xid on can only take numbers above last_seq.
    last_seq bigint := relay.last_seq();
    next_xid bigint := relay.next_xid();
    late_bound bigint := relay.late_bound(last_snapshot, open_xids, bounds, young_bound);
    guard text := relay.drop_if_frozen();
    fewest_to_size CONSTANT integer := 100;
    active record;
    chosen record;
    closed relay.page;
    summary relay.page;
BEGIN
    IF NOT relay.is_member(me) THEN
        RETURN;
    END IF;
    summary.visited := cardinality(queues);
    FOR active IN
        SELECT q.*, first.seq AS first, first.size AS first_size, EXISTS (
            SELECT FROM relay.outbox o WHERE o.queue = q.name AND o.stage = 'push' AND o.seq > last_seq OFFSET 0
        ) AS is_misnumbered
        FROM unnest(queues, cursors, lanes) WITH ORDINALITY q (name, cursor, lanes, place), LATERAL (
            SELECT o.seq, o.size FROM relay.outbox o
            WHERE o.queue = q.name AND o.stage = 'push' AND o.seq > least(q.cursor, late_bound)
              AND (o.seq > q.cursor OR NOT pg_visible_in_snapshot(o.xid, last_snapshot))
            ORDER BY o.seq LIMIT 1) first
    LOOP
        IF active.is_misnumbered THEN
            RETURN;
        ELSIF relay.is_closed(active.name) THEN
            SELECT active.name, active.first - 1, true INTO closed.queue, closed.reached, closed.is_closed;
            RETURN NEXT closed;
            CONTINUE;
        END IF;
        chosen := relay.choose_page(
            active.name, active.lanes, ARRAY(SELECT jsonb_array_elements_text(held -> active.name)), active.cursor,
            last_snapshot, active.first, last_seq,
            least(most, greatest(budget / (active.first_size + 1), fewest_to_size))::integer, budget);
        RETURN QUERY SELECT * FROM relay.read_page(active.name, chosen.reached, chosen.rows);
        most := most - coalesce(cardinality(chosen.rows), 0);
        budget := budget - chosen.bytes;
        IF most <= 0 OR budget <= 0 THEN
            summary.visited := active.place;
            EXIT;
        END IF;
    END LOOP;
    SELECT pg_current_snapshot(), last_seq, next_xid, late_bound
    INTO summary.snapshot, summary.last_seq, summary.next_xid, summary.late_bound;
    RETURN NEXT summary;
END $$;

-- Waits until a transaction that may hold a message has ended, or the timeout, and then fetches with a new snapshot.
CREATE OR REPLACE FUNCTION relay.wait_and_fetch(
    quiet float8, timeout float8,
    me uuid, queues text[], cursors bigint[], lanes bigint[], held jsonb, most integer, budget bigint,
    last_snapshot pg_snapshot, open_xids xid8[], bounds bigint[], young_bound bigint
) RETURNS SETOF relay.page LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := clock_timestamp();
    waited float8 := 0;
    slept text;
BEGIN
    WHILE waited < timeout
          AND (relay.late_bound(last_snapshot, open_xids, bounds, young_bound) < relay.last_seq()) IS NOT TRUE
    LOOP
        slept := pg_sleep(relay.nap(quiet + waited, timeout - waited));
        waited := date_part('epoch', clock_timestamp() - started);
    END LOOP;
    RETURN QUERY SELECT * FROM relay.fetch(
        me, queues, cursors, lanes, held, most, budget, last_snapshot, open_xids, bounds, young_bound);
END $$;

-- Failed messages whose retry is due, up to `most` of each queue. Each was the first of its key when it failed, so
-- it can go at any time. Plan: outbox_due.
CREATE OR REPLACE FUNCTION relay.fetch_retries(queues text[], lanes bigint[], most integer, budget bigint)
RETURNS SETOF relay.page LANGUAGE plpgsql STABLE AS $$
DECLARE
    guard text := relay.drop_if_frozen();
    due record;
    fitting record;
BEGIN
    FOR due IN
        SELECT q.name, found.* FROM unnest(queues, lanes) q (name, lanes), LATERAL (
            SELECT array_agg(address) AS rows, array_agg(size) AS sizes FROM (
                SELECT o.address, o.size FROM relay.undelivered o
                WHERE o.queue = q.name AND o.stage = 'push' AND o.due_at <= statement_timestamp()
                  AND relay.in_lanes(o.key, o.seq, q.lanes)
                ORDER BY o.due_at, o.seq LIMIT most) oldest) found
        WHERE found.rows IS NOT NULL
    LOOP
        CONTINUE WHEN relay.is_closed(due.name);
        fitting := relay.fit(due.sizes, budget);
        RETURN QUERY SELECT * FROM relay.read_page(due.name, NULL, due.rows[:fitting.count]);
        budget := budget - fitting.bytes;
        EXIT WHEN budget <= 0;
    END LOOP;
END $$;

-- Of these messages, those that no longer wait as failed: delivered, deleted, dead or moved. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.cleared(queues text[], seqs bigint[]) RETURNS SETOF bigint
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT h.seq FROM unnest(queues, seqs) h (queue, seq)
    WHERE (SELECT o.due_at FROM relay.undelivered o WHERE o.queue = h.queue AND o.stage = 'push' AND o.seq = h.seq) IS NULL;
END $$;

-- For `run --once`: how many messages numbered up to `last` still wait in each open queue, counting to 100,000.
CREATE OR REPLACE FUNCTION relay.remaining(queues text[], last bigint, OUT queue text, OUT count bigint)
RETURNS SETOF record LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT q, n FROM unnest(queues) q, LATERAL (
        SELECT count(*) AS n FROM (
            SELECT FROM relay.undelivered o WHERE o.queue = q AND o.stage = 'push' AND o.seq <= last
            ORDER BY o.seq LIMIT 100000) waiting) counted
    WHERE n > 0 AND NOT relay.is_closed(q);
END $$;
