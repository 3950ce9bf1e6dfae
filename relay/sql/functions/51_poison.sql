-- A record that an inbox cannot get past, and handling records again.

-- The pull queue that takes what an operator sets aside, for a handler that has no retry queue.
CREATE OR REPLACE FUNCTION relay.aside_queue(scope text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN CASE WHEN octet_length(scope) <= 240 THEN scope ELSE md5(scope) END || '/aside';

-- An inbox is about to take a partition up at this record. Returns how often one has done so before without coming to
-- an end, or null if the record is a duplicate. With no record, it has come to an end. Unless it `takes_suspect`, a
-- record that was started before will have to wait, so this does not count.
CREATE OR REPLACE FUNCTION relay.note_start(scope text, partition integer, record text, id text, takes_suspect boolean)
RETURNS integer LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    before integer;
BEGIN
    IF record IS NULL THEN
        DELETE FROM relay.starts s WHERE s.scope = scope AND s.partition = partition;
    ELSIF NOT EXISTS (SELECT FROM relay.seen s WHERE s.scope = scope AND s.id = id) THEN
        before := coalesce(
            (SELECT s.count FROM relay.starts s WHERE s.scope = scope AND s.partition = partition AND s.record = record), 0);
        INSERT INTO relay.starts SELECT scope, partition, record, before + 1 WHERE before = 0 OR takes_suspect
        ON CONFLICT ON CONSTRAINT starts_pkey DO UPDATE SET record = excluded.record, count = excluded.count;
    END IF;
    RETURN before;
END $$;

-- Puts a record into a pull queue, once for each `place`. Kafka has taken it, so it is exempt from the size limit, as a
-- replay is. One that an operator has asked for is dead.
CREATE OR REPLACE FUNCTION relay.set_aside(
    scope text, partition integer, "offset" bigint, place text, keep interval, queue text,
    key bytea, value bytea, headers jsonb, error text, traceback text
) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    is_asked_for boolean;
BEGIN
    DELETE FROM relay.skips s WHERE s.scope = scope AND s.partition = partition AND s."offset" = "offset";
    is_asked_for := FOUND;
    IF queue IS NULL THEN
        queue := relay.aside_queue(scope);
        PERFORM relay.create_queue(queue) WHERE NOT EXISTS (SELECT FROM relay.queues q WHERE q.name = queue);
    END IF;
    PERFORM relay.pull_queue(queue);
    IF relay.first_seen(scope || '/moved', place, keep) THEN
        INSERT INTO relay.outbox (queue, key_bytes, payload_bytes, headers, version, stage, last_error, traceback)
        VALUES (queue, CASE WHEN octet_length(key) <= 1024 THEN key ELSE sha256(key) END, value, headers, 0,
                CASE WHEN is_asked_for THEN 'dead' ELSE 'push' END::relay.stage, error, traceback);
    END IF;
    RETURN true;
END $$;

-- For an operator: asks the inbox to set the record aside.
CREATE OR REPLACE FUNCTION relay.skip(scope text, partition integer, "offset" bigint) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO relay.skips VALUES (scope, partition, "offset") ON CONFLICT DO NOTHING;
END $$;

-- Whether that is still to be done. `withdraws` takes the request back.
CREATE OR REPLACE FUNCTION relay.is_skip_waiting(scope text, partition integer, "offset" bigint, withdraws boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    PERFORM FROM relay.skips s WHERE s.scope = scope AND s.partition = partition AND s."offset" = "offset" FOR UPDATE;
    IF NOT FOUND THEN
        RETURN false;
    END IF;
    DELETE FROM relay.skips s WHERE withdraws AND s.scope = scope AND s.partition = partition AND s."offset" = "offset";
    RETURN true;
END $$;

-- Forgets a bounded share of a scope's ids: those seen from `since` to `until`, or just one. Call it again with the
-- `reached` that it returned, until that is null. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.forget_ids(
    scope text, id text, since timestamptz, until timestamptz, dry_run boolean, INOUT reached text, OUT count bigint
) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    share CONSTANT integer := 10000;
    rows tid[];
BEGIN
    SELECT array_agg(ctid) FILTER (WHERE seen_at BETWEEN coalesce(since, '-infinity') AND until AND s.id = coalesce(id, s.id)),
           CASE WHEN count(*) = share AND id IS NULL THEN max(s.id) END
    INTO rows, reached FROM (
        SELECT ctid, * FROM relay.seen s
        WHERE s.scope = scope AND s.id >= coalesce(id, reached, '') AND s.id IS DISTINCT FROM reached
        ORDER BY s.id LIMIT share) s;
    count := coalesce(cardinality(rows), 0);
    DELETE FROM relay.seen WHERE NOT dry_run AND ctid = ANY (rows);
END $$;

-- Lowers a bounded share of a scope's versions by a hair. So each key's newest event passes once more, and no older one.
-- Call it again with what it returned, until that is null. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.reopen_versions(scope text, INOUT reached text) LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    WITH lowered AS (
        UPDATE relay.versions v SET version = v.version - 1e-30 WHERE v.scope = scope AND v.key = ANY (ARRAY(
            SELECT s.key FROM relay.versions s
            WHERE s.scope = scope AND s.key >= coalesce(reached, '') AND s.key IS DISTINCT FROM reached
            ORDER BY s.key LIMIT 1000))
        RETURNING v.key)
    SELECT max(key) INTO reached FROM lowered;
END $$;
