-- What the reader of the log asks and records. It is a relay, or a command while no relay is. docs/architecture.md explains
-- when a change goes straight to Kafka, and when through the outbox.

-- Ends a reader's turn. Those of its transactional ids that have pending receipts are in doubt from now on.
CREATE OR REPLACE FUNCTION relay.release_stream(me uuid, ids text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE relay.transactional_ids t
    SET relay = CASE WHEN EXISTS (SELECT FROM relay.pending_receipts p WHERE p.transactional_id = t.id) THEN gen_random_uuid() END
    WHERE t.id = ANY (ids) AND t.relay = me;
    UPDATE relay.stream SET reader = NULL WHERE reader = me;
END $$;

-- No row if there is nothing to read, or a member is reading it. Skips a locked row.
CREATE OR REPLACE FUNCTION relay.claim_stream(me uuid) RETURNS TABLE (slot name, lsn numeric, counted bigint, handled bigint)
LANGUAGE plpgsql AS $$
#variable_conflict use_column
DECLARE
    last uuid;
BEGIN
    SELECT reader INTO last FROM relay.stream WHERE lsn IS NOT NULL;
    IF NOT FOUND THEN
        RETURN;
    END IF;
    -- With no relay left, no heartbeat removes one that has died.
    DELETE FROM relay.relays WHERE id = (
        SELECT id FROM relay.relays WHERE id = last AND id <> me AND expires_at < clock_timestamp() FOR UPDATE SKIP LOCKED);
    IF (last = me OR NOT relay.is_member(last)) AND relay.slot_loss() IS NULL THEN
        RETURN QUERY
        UPDATE relay.stream SET reader = me, server_started_at = pg_postmaster_start_time()
        WHERE only_row = (SELECT only_row FROM relay.stream WHERE reader IS NOT DISTINCT FROM last AND lsn IS NOT NULL FOR UPDATE SKIP LOCKED)
        RETURNING slot, lsn - '0/0', counted, handled;
    END IF;
END $$;

CREATE OR REPLACE FUNCTION relay.is_reader(me uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM relay.stream WHERE reader = me AND server_started_at = pg_postmaster_start_time());
END $$;

-- Begins each write of the reader. False if its turn is over. The commit waits for the disk, and for a synchronous
-- standby: the slot is told a position only once that cannot be lost.
CREATE OR REPLACE FUNCTION relay.begin_as_reader(me uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', replace(current_setting('synchronous_commit'), 'off', 'local'), true)
    FROM relay.stream FOR UPDATE;
    RETURN relay.is_reader(me);
END $$;

-- Whether the log has been read up to the mark. Null if it never will be.
CREATE OR REPLACE FUNCTION relay.has_read_log(mark pg_lsn) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT lsn >= mark FROM relay.stream WHERE relay.slot_loss() IS NULL);
END $$;

-- The captures, their tables as they are now, and the given types. The log has a commit a moment before anyone can see it,
-- so `is_visible` says whether the transaction `after` is in this snapshot. No row if the reader's turn is over.
CREATE OR REPLACE FUNCTION relay.log_captures(me uuid, after xid, types oid[])
RETURNS TABLE (is_visible boolean, lsn numeric, captures jsonb, described jsonb) LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_variable
BEGIN
    RETURN QUERY SELECT
        after IS NULL OR pg_visible_in_snapshot((relay.next_xid() - age(after))::text::xid8, pg_current_snapshot()),
        pg_current_wal_insert_lsn() - '0/0',
        (SELECT coalesce(jsonb_agg(jsonb_build_object(
            'number', c.number, 'table', c.source::oid::bigint, 'queue', c.queue, 'names', c.columns, 'attnums', c.attnums,
            'has_envelope', c.envelope, 'since', c.since - '0/0', 'first_version', relay.first_version(c.era), 'tag', c.tag,
            'layout', c.layout, 'layout_now', relay.layout(c.source), 'is_off_limits', relay.is_off_limits(c.queue),
            'has_full_identity', NOT EXISTS (
                SELECT FROM pg_class WHERE oid IN (SELECT relay.tables_of(c.source)) AND relreplident <> 'f')) ORDER BY c.number), '[]')
         FROM relay.captures c WHERE c.since IS NOT NULL),
        (SELECT coalesce(jsonb_object_agg(type, relay.describe_type(type)), '{}') FROM unnest(types) type)
    -- A stream begins where the slot stands, without a word, if that is further on than was asked for.
    WHERE relay.is_reader(me) AND NOT EXISTS (SELECT FROM relay.stream s, relay.own_slot() o WHERE o.confirmed > s.lsn);
END $$;

-- False if a backfill has the row locked.
CREATE OR REPLACE FUNCTION relay.note_layout(capture integer, layout jsonb) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE relay.captures SET layout = note_layout.layout
    WHERE number = (SELECT number FROM relay.captures WHERE number = capture FOR UPDATE SKIP LOCKED);
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION relay.note_gap(capture integer, gap text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    UPDATE relay.captures c SET gap = note_gap.gap WHERE c.number = capture AND c.gap IS NULL;
END $$;

-- History keeps only a count of the changes that went straight to Kafka. That gives status its rate, and tells `retry` and
-- `replay` that whatever is stored of the queue may have been superseded.
CREATE OR REPLACE FUNCTION relay.count_changes(queue text, count integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO relay.history (delivered_at, expires_at, first_seq, last_seq, count, queue)
    SELECT now(), now() + interval '1 minute', seq, seq, count_changes.count, count_changes.queue FROM nextval('relay.seq') seq;
END $$;

-- Whether a queue's changes may go straight to Kafka: only if nothing of it waits in the outbox. Null if that is likely
-- to be so in a moment. This commit also takes the receipts that it has seen to the disk, so no crash can have their
-- messages sent again after newer changes. Plan: the primary key, and outbox_due.
CREATE OR REPLACE FUNCTION relay.open_for_changes(me uuid, name text) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    few CONSTANT integer := 20000;
    waiting bigint;
BEGIN
    IF NOT relay.begin_as_reader(me) OR relay.is_off_limits(name)
       OR EXISTS (SELECT FROM relay.pending_receipts p WHERE name = ANY (p.queues) AND p.is_of_log)
       OR EXISTS (SELECT FROM relay.committed_changes WHERE queue = name)
       OR EXISTS (SELECT FROM relay.captures c JOIN relay.unsent u ON u.capture = c.number WHERE c.queue = name)
       OR EXISTS (SELECT FROM relay.undelivered WHERE queue = name AND stage = 'push' AND due_at IS NOT NULL)
    THEN
        RETURN false;
    END IF;
    waiting := (SELECT count(*) FROM (SELECT FROM relay.undelivered WHERE queue = name AND stage = 'push' ORDER BY seq DESC LIMIT few) w);
    IF waiting = 0 THEN
        PERFORM relay.count_changes(name, 0);
    END IF;
    RETURN CASE waiting WHEN 0 THEN true WHEN few THEN false END;
END $$;

-- The end of a change's id is its number.
CREATE OR REPLACE FUNCTION relay.change_number(id uuid) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN ('x' || right(id::text, 12))::bit(48)::bigint;

-- Records the position, and with it puts into the outbox the changes that did not go straight to Kafka. `changes` has an
-- array for each: capture, op, key, version, problem, id, seconds since 1970. `payloads` has a line for each, empty
-- for a tombstone. The reader's pending receipts with these ids and tokens are behind the position. False if its turn is over.
CREATE OR REPLACE FUNCTION relay.advance_stream(
    me uuid, lsn numeric, counted bigint, handled bigint, changes jsonb, payloads text, published jsonb, ids text[], tokens bigint[]
) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    committed jsonb;
    queues jsonb;
BEGIN
    IF NOT relay.begin_as_reader(me) THEN
        RETURN false;
    END IF;
    PERFORM relay.count_changes(key, value::integer) FROM jsonb_each_text(published);
    committed := (SELECT jsonb_object_agg(queue, numbers) FROM relay.committed_changes);
    queues := (SELECT jsonb_object_agg(number, queue) FROM relay.captures WHERE via = 'log');
    PERFORM relay.send_change((c -> 0)::integer, queue, c ->> 1, c ->> 2, nullif(payload, ''), (c -> 3)::bigint, c ->> 4,
                              (c ->> 5)::uuid, to_timestamp((c -> 6)::float8))
    FROM (SELECT *, queues ->> (c ->> 0) AS queue
          FROM (SELECT jsonb_array_elements(changes) AS c, string_to_table(payloads, E'\n') AS payload) zipped) given
    WHERE queue IS NOT NULL AND ((committed ->> queue)::int8multirange @> relay.change_number((c ->> 5)::uuid)) IS NOT TRUE;
    DELETE FROM relay.committed_changes WHERE upper(numbers) - 1 <= handled;
    FOR i IN 1 .. cardinality(ids) LOOP
        DELETE FROM relay.pending_receipts p WHERE p.transactional_id = ids[i] AND p.token = tokens[i];
    END LOOP;
    UPDATE relay.stream SET lsn = '0/0'::pg_lsn + lsn, counted = counted, handled = handled;
    RETURN true;
END $$;

-- A reader that has gone did commit these changes to Kafka. The next one reads them again, and puts them into the outbox,
-- where they wait while the transaction is in doubt. So those that are there are taken out, and the rest are kept out.
-- Plan: the primary key; they are the queue's first rows.
CREATE OR REPLACE FUNCTION relay.note_committed_changes(queues text[], numbers int8multirange[]) RETURNS void
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    waiting record;
BEGIN
    PERFORM FROM relay.stream FOR UPDATE;
    FOR i IN 1 .. cardinality(queues) LOOP
        FOR waiting IN
            SELECT o.ctid, relay.change_number(o.id) AS number FROM relay.outbox o
            WHERE o.queue = queues[i] AND o.stage = 'push' AND o.id::text LIKE '________-____-8%' AND o.headers ? 'op'
              AND o.version IS NULL
            ORDER BY o.seq
        LOOP
            EXIT WHEN waiting.number >= upper(numbers[i]);
            DELETE FROM relay.outbox WHERE ctid = waiting.ctid AND numbers[i] @> waiting.number;
        END LOOP;
        INSERT INTO relay.committed_changes AS c
        SELECT queues[i], numbers[i] FROM relay.stream s WHERE upper(numbers[i]) - 1 > s.handled
        ON CONFLICT (queue) DO UPDATE SET numbers = c.numbers + excluded.numbers;
    END LOOP;
END $$;
