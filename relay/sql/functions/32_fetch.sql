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

CREATE OR REPLACE FUNCTION relay.last_drawn() RETURNS bigint LANGUAGE sql
RETURN coalesce(pg_sequence_last_value('relay.seq'), 0);

-- Its entry point. That cannot be inlined, and would double the cost of each look in the waits below.
CREATE OR REPLACE FUNCTION relay.last_seq() RETURNS bigint LANGUAGE sql RETURN relay.last_drawn();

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
    WHILE waited < timeout AND relay.last_drawn() = last_seq LOOP
        slept := pg_sleep(relay.nap(quiet + waited, timeout - waited));
        waited := date_part('epoch', clock_timestamp() - started);
    END LOOP;
END $$;

-- True for a queue that a relay must leave alone for now.
CREATE OR REPLACE FUNCTION relay.is_off_limits(queue text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN relay.is_paused(queue) OR EXISTS (SELECT FROM relay.queues WHERE name = queue);
END $$;

-- A relay that is frozen while its rows are being sent would hold a lock that DDL, and every sender queued
-- behind that DDL, waits for. The setting ends with the statement, so it is safe behind a pooler.
CREATE OR REPLACE FUNCTION relay.drop_if_frozen() RETURNS text LANGUAGE sql
RETURN set_config('tcp_user_timeout', '5000', true);

-- The outbox as a relay is given it. Text that has no form in UTF-8 is left out.
CREATE OR REPLACE VIEW relay.fetchable AS
SELECT queue, xid, due_at, key AS stored_key,
       seq, CASE WHEN relay.is_readable(key) THEN key END AS key,
       CASE WHEN relay.is_utf8() OR relay.is_readable(payload::text) THEN payload END AS payload, payload_bytes, id,
       CASE WHEN relay.is_utf8() OR relay.is_readable(headers::text) THEN headers END AS headers, size, created_at, version,
       (due_at IS NOT NULL)::integer + 2 * (NOT relay.is_utf8() AND relay.encoding_problem(o) IS NOT NULL)::integer AS flags,
       key_bytes
FROM relay.outbox o WHERE stage = 'push';

-- How far one page may reach from the number `first`, and the numbers on the way that are under receipts. The range is
-- short where many of its rows may be passed by, so that no one fetch takes long. Plan: receipts_numbers.
CREATE OR REPLACE FUNCTION relay.page_range(
    queue text, first bigint, cursor bigint, has_held_keys boolean, INOUT last bigint, OUT delivered int8multirange
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    plain_range CONSTANT bigint := 2000000;
    range_past_held_keys CONSTANT bigint := 100000;
    range_past_receipts CONSTANT bigint := 20000;
    hash bigint := hashtext(queue);
BEGIN
    last := least(last, greatest(first, cursor) + CASE WHEN has_held_keys THEN range_past_held_keys ELSE plain_range END);
    IF EXISTS (SELECT FROM relay.indexed_receipts r WHERE r.queue_hash @> hash AND r.seqs && int8range(first, NULL)) THEN
        last := least(last, first + range_past_receipts);
        SELECT range_agg(part) INTO delivered FROM relay.indexed_receipts r, unnest(r.seqs) part
        WHERE r.queue_hash @> hash AND r.seqs && int8range(first, greatest(first, last), '[]') AND r.queue || '' = page_range.queue;
    END IF;
END $$;

-- The next messages of each queue, in the order given, until it has `most` or has used its `budget` of bytes: those in
-- the relay's lanes that it has not met, and that are neither delivered nor of a key that is `held`. The summary says
-- which rows are whose page, and describes the snapshot; the function is STABLE, so there is only one.
-- It is missing if what the relay remembers no longer holds: it has lost its membership, or the sequence has fallen
-- behind the stored numbers. Plan: one range of the primary key for each queue.
CREATE OR REPLACE FUNCTION relay.fetch(
    me uuid, queues text[], cursors bigint[], lanes bigint[], held jsonb, most integer, budget bigint,
    last_snapshot pg_snapshot, open_xids xid8[], bounds bigint[], young_bound bigint
) RETURNS SETOF relay.fetched LANGUAGE plpgsql STABLE AS $$
DECLARE
    -- In this order: a transaction that gets an id from next_xid on can only take numbers above last_seq.
    last_seq bigint := relay.last_drawn();
    next_xid bigint := relay.next_xid();
    late_bound bigint := relay.late_bound(last_snapshot, open_xids, bounds, young_bound);
    guard text := relay.drop_if_frozen();
    in_doubt text[] := ARRAY(SELECT unnest(d.queues) FROM relay.in_doubt d);
    visited integer := cardinality(queues);
    pages jsonb[] := '{}';
    count integer := 0;
    active record;
    held_keys bytea[];
    last bigint;
    delivered int8multirange;
    message relay.fetched;
    ending relay.fetched;
BEGIN
    IF NOT relay.is_member(me) THEN
        RETURN;
    END IF;
    FOR active IN
        SELECT q.*, first.seq AS first FROM unnest(queues, cursors, lanes) WITH ORDINALITY q (name, cursor, lanes, place), LATERAL (
            SELECT o.seq FROM relay.outbox o
            WHERE o.queue = q.name AND o.stage = 'push' AND o.seq > least(q.cursor, late_bound)
              AND (o.seq > q.cursor OR NOT pg_visible_in_snapshot(o.xid, last_snapshot))
            ORDER BY o.seq LIMIT 1) first
    LOOP
        IF relay.is_ahead_of_sequence(active.name, 'push') THEN
            RETURN;
        ELSIF relay.is_off_limits(active.name) OR active.name = ANY (in_doubt) THEN
            pages := array_append(pages, jsonb_build_object(
                'queue', active.name, 'end', count, 'reached', active.first - 1, 'is_off_limits', true));
            CONTINUE;
        END IF;
        held_keys := ARRAY(SELECT decode(jsonb_array_elements_text(held -> active.name), 'hex'));
        SELECT * INTO last, delivered FROM relay.page_range(active.name, active.first, active.cursor, held_keys <> '{}', last_seq);
        FOR message IN
            SELECT f.seq, f.key, f.payload, f.payload_bytes, f.id, f.headers, f.size, f.created_at, f.version, f.flags,
                   NULL::jsonb, f.key_bytes
            FROM relay.fetchable f
            WHERE f.queue = active.name AND f.seq BETWEEN active.first AND last
              AND (f.seq > active.cursor OR NOT pg_visible_in_snapshot(f.xid, last_snapshot))
              AND relay.in_lanes(f.stored_key, f.seq, active.lanes)
              AND (f.due_at IS NULL OR f.key IS NOT NULL)  -- one that has failed is read only for the key that it holds
              AND (cardinality(held_keys) = 0 OR (coalesce(f.key_bytes, textsend(f.key)) IN (SELECT unnest(held_keys))) IS NOT TRUE)
              AND (f.seq <@ delivered) IS NOT TRUE
            ORDER BY f.seq
        LOOP
            RETURN NEXT message;
            count := count + 1;
            budget := budget - message.size;
            EXIT WHEN count >= most OR budget <= 0;
        END LOOP;
        pages := array_append(pages, jsonb_build_object(
            'queue', active.name, 'end', count, 'reached', CASE WHEN count >= most OR budget <= 0 THEN message.seq ELSE last END));
        IF count >= most OR budget <= 0 THEN
            visited := active.place;
            EXIT;
        END IF;
    END LOOP;
    ending.summary := jsonb_build_object('pages', pages, 'visited', visited, 'snapshot', jsonb_build_object(
        'text', pg_current_snapshot()::text, 'last_seq', last_seq, 'next_xid', next_xid, 'late_bound', late_bound));
    RETURN NEXT ending;
END $$;

-- Waits until a transaction that may hold a message has ended, or the timeout, and then fetches with a new snapshot.
CREATE OR REPLACE FUNCTION relay.wait_and_fetch(
    quiet float8, timeout float8,
    me uuid, queues text[], cursors bigint[], lanes bigint[], held jsonb, most integer, budget bigint,
    last_snapshot pg_snapshot, open_xids xid8[], bounds bigint[], young_bound bigint
) RETURNS SETOF relay.fetched LANGUAGE plpgsql AS $$
DECLARE
    started timestamptz := clock_timestamp();
    waited float8 := 0;
    slept text;
BEGIN
    WHILE waited < timeout
          AND (relay.late_bound(last_snapshot, open_xids, bounds, young_bound) < relay.last_drawn()) IS NOT TRUE
    LOOP
        slept := pg_sleep(relay.nap(quiet + waited, timeout - waited));
        waited := date_part('epoch', clock_timestamp() - started);
    END LOOP;
    RETURN QUERY SELECT * FROM relay.fetch(
        me, queues, cursors, lanes, held, most, budget, last_snapshot, open_xids, bounds, young_bound);
END $$;

-- Failed messages whose retry is due, up to `most`, and a summary that also says which of the queues wait. Each was
-- the first of its key when it failed, so it can go at any time. Plan: outbox_due.
CREATE OR REPLACE FUNCTION relay.review(queues text[], lanes bigint[], most integer, budget bigint)
RETURNS SETOF relay.fetched LANGUAGE plpgsql STABLE AS $$
DECLARE
    guard text := relay.drop_if_frozen();
    pages jsonb[] := '{}';
    count integer := 0;
    in_doubt text[] := ARRAY(SELECT unnest(d.queues) FROM relay.in_doubt d INTERSECT SELECT unnest(queues));
    due record;
    number bigint;
    message relay.fetched;
    ending relay.fetched;
BEGIN
    FOR due IN
        SELECT q.name, found.seqs FROM unnest(queues, lanes) q (name, lanes), LATERAL (
            SELECT array_agg(seq) AS seqs FROM (
                SELECT o.seq FROM relay.undelivered o
                WHERE o.queue = q.name AND o.stage = 'push' AND o.due_at <= statement_timestamp()
                  AND relay.in_lanes(o.key, o.seq, q.lanes)
                ORDER BY o.due_at, o.seq LIMIT most) oldest) found
        WHERE found.seqs IS NOT NULL
    LOOP
        CONTINUE WHEN relay.is_off_limits(due.name) OR due.name = ANY (in_doubt);
        FOREACH number IN ARRAY due.seqs LOOP
            SELECT f.seq, f.key, f.payload, f.payload_bytes, f.id, f.headers, f.size, f.created_at, f.version, f.flags,
                   NULL::jsonb, f.key_bytes
            INTO message FROM relay.fetchable f WHERE f.queue = due.name AND f.seq = number;
            RETURN NEXT message;
            count := count + 1;
            budget := budget - message.size;
            EXIT WHEN count >= most OR budget <= 0;
        END LOOP;
        pages := array_append(pages, jsonb_build_object('queue', due.name, 'end', count));
        EXIT WHEN count >= most OR budget <= 0;
    END LOOP;
    ending.summary := jsonb_build_object('pages', pages, 'in_doubt', in_doubt, 'paused', ARRAY(
        SELECT DISTINCT name FROM relay.pauses, unnest(queues) name WHERE relay.matches(name, pattern)));
    RETURN NEXT ending;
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
    WHERE n > 0 AND NOT relay.is_off_limits(q);
END $$;
