-- Turning a captured table's rows into messages, whichever way they are captured.
--
-- A capture is bound to columns and never to their names, so no rename can put another column in a captured one's place.

CREATE OR REPLACE FUNCTION relay.primary_key(source regclass, OUT name text, OUT type text, OUT place bigint)
RETURNS SETOF record LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT a.attname::text, format_type(a.atttypid, a.atttypmod), k.place
    FROM pg_constraint c, unnest(c.conkey) WITH ORDINALITY k (number, place), pg_attribute a
    WHERE c.conrelid = source AND c.contype = 'p' AND a.attrelid = source AND a.attnum = k.number
    ORDER BY k.place;
END;

CREATE OR REPLACE FUNCTION relay.tables_of(source regclass) RETURNS SETOF regclass LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT source UNION SELECT relid FROM pg_partition_tree(source);
END;

-- The table's own name can be a built-in type's, such as line.
CREATE OR REPLACE FUNCTION relay.row_type(source regclass) RETURNS regtype LANGUAGE sql STABLE
RETURN (SELECT reltype FROM pg_class WHERE oid = source);

CREATE OR REPLACE FUNCTION relay.refuse_virtual(source regclass, columns text[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM relay.refuse(format('%I is a virtual generated column, which a trigger sees as null', attname), 'Make it STORED.')
    FROM pg_attribute WHERE attrelid = source AND attname = ANY (columns) AND attgenerated = 'v';
END $$;

-- The key's columns, then the payload's. `name` is the one in the payload, and `name_now` is null once the column has
-- been dropped. A restore renumbers columns, so a trigger knows each by a function that depends on it.
CREATE OR REPLACE FUNCTION relay.bound_columns(c relay.captures)
RETURNS TABLE (place bigint, is_key boolean, name text, name_now text, type oid, modifier integer) LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT n, n <= c.key_size, c.columns[n - c.key_size], a.attname::text COLLATE "default", a.atttypid, a.atttypmod
    FROM generate_series(1::bigint, c.key_size + cardinality(c.columns)) n
    LEFT JOIN pg_attribute a ON a.attrelid = c.source AND NOT a.attisdropped AND a.attnum = coalesce(c.attnums[n], (
        SELECT d.refobjsubid FROM pg_depend d
        WHERE d.classid = 'pg_proc'::regclass AND d.objid = to_regproc(format('relay.capture_%s_%s', c.number, n))
          AND d.refclassid = 'pg_class'::regclass AND d.refobjid = c.source AND d.refobjsubid > 0))
    ORDER BY n;
END $$;

-- Expressions for a row's key and payload. `reader` gives one column, from its place (%1$s) or its name (%2$I).
-- The key is null if one of its columns has gone.
CREATE OR REPLACE FUNCTION relay.row_expressions(c relay.captures, reader text, OUT key text, OUT payload text)
LANGUAGE plpgsql STABLE AS $$
DECLARE
    pairs_in_a_call CONSTANT integer := 50;  -- a function takes 100 arguments
BEGIN
    SELECT format(CASE count(*) WHEN 1 THEN 'coalesce(to_jsonb(%s) #>> ''{}'', ''null'')' ELSE 'jsonb_build_array(%s)::text' END,
                  string_agg(format(reader, place, name_now), ', ' ORDER BY place))
    INTO key FROM relay.bound_columns(c) WHERE is_key AND name_now IS NOT NULL HAVING count(*) = c.key_size;
    SELECT coalesce(string_agg(format('jsonb_build_object(%s)', pairs), ' || '), 'jsonb_build_object()') INTO payload FROM (
        SELECT string_agg(format('%L, %s', name, format(reader, place, name_now)), ', ') AS pairs
        FROM relay.bound_columns(c) WHERE NOT is_key AND name_now IS NOT NULL GROUP BY place / pairs_in_a_call) calls;
END $$;

-- The slow way to read a row, which never fails: for when a captured column has been dropped, or a value has no JSON form.
CREATE OR REPLACE FUNCTION relay.read_row(capture integer, "row" anyelement, OUT key text, OUT payload jsonb, OUT problem text)
LANGUAGE plpgsql STRICT AS $$
DECLARE
    expressions record := relay.row_expressions((SELECT c FROM relay.captures c WHERE number = capture), '($1).%2$I');
BEGIN
    IF expressions.key IS NOT NULL THEN
        EXECUTE 'SELECT ' || expressions.key INTO key USING "row";
        EXECUTE 'SELECT ' || expressions.payload INTO payload USING "row";
    END IF;
EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
    problem := 'a value has no JSON form: ' || SQLERRM;
END $$;

CREATE OR REPLACE FUNCTION relay.envelope(op text, before jsonb, after jsonb) RETURNS jsonb LANGUAGE sql STABLE
RETURN jsonb_build_object('op', op, 'before', before, 'after', after);

-- Triggers number their changes from relay.seq, and the log by counting them. A new era begins whenever a capture from
-- the log begins or ends, so versions go on rising when a table moves from one to the other.
CREATE OR REPLACE FUNCTION relay.first_version(era integer) RETURNS bigint LANGUAGE sql IMMUTABLE
RETURN era * 100000000000000;

-- Why a change cannot be a message, if it cannot.
CREATE OR REPLACE FUNCTION relay.change_problem(key text, payload text, headers jsonb) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    size bigint := octet_length(key) + coalesce(octet_length(payload), 0) + octet_length(headers::text);
    size_limit integer := (SELECT max_message_bytes FROM relay.settings);
    too_deep CONSTANT text := 'it is nested over 1,000 levels deep';
BEGIN
    IF octet_length(key) > 1024 THEN
        RETURN format('its key is %s bytes, over the limit of 1024', octet_length(key));
    ELSIF size > size_limit THEN
        RETURN format('it is %s bytes, over the limit of %s', size, size_limit);
    ELSIF size - octet_length(replace(replace(payload, '[', ''), '{', '')) > 2000 THEN
        BEGIN
            RETURN CASE WHEN payload::jsonb @? 'strict $.**{1001}' THEN too_deep END;
        EXCEPTION WHEN program_limit_exceeded THEN
            RETURN too_deep;
        END;
    END IF;
    RETURN NULL;
END $$;

-- A change that cannot be a message must not fail the application's write. It is noted for status instead, until the
-- row's next change. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.send_change(
    capture integer, queue text, op text, key text, payload text, version bigint, problem text,
    id uuid DEFAULT gen_random_uuid(), created_at timestamptz DEFAULT clock_timestamp()
) RETURNS boolean LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    headers jsonb := jsonb_build_object('op', op, 'version', version::text);
BEGIN
    -- Until some row has been unsent, a look at this sequence saves a query.
    IF problem IS NOT NULL OR octet_length(key) > 1024 OR octet_length(payload) > 10000
       OR pg_sequence_last_value('relay.unsent_number_seq') IS NOT NULL
    THEN
        DELETE FROM relay.unsent u WHERE u.capture = capture AND u.digest = hashtextextended(key, 0);
        problem := coalesce(problem, relay.change_problem(key, payload, headers));
        IF problem IS NOT NULL THEN
            INSERT INTO relay.unsent (capture, digest, key, problem)
            SELECT capture, hashtextextended(key, 0), left(key, 200), problem
            WHERE op <> 'delete' OR payload IS NOT NULL OR octet_length(key) <= 1024  -- such a row was never sent
            ON CONFLICT DO NOTHING;
            RETURN false;
        END IF;
    END IF;
    INSERT INTO relay.outbox (queue, key, payload, tombstone, headers, id, created_at)
    VALUES (queue, key, payload::json, payload IS NULL, headers, id, created_at);
    RETURN true;
END $$;
