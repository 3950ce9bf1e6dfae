-- Beginning and ending captures. These run with the caller's rights: it must own the table and the relay schema.

CREATE OR REPLACE FUNCTION relay.has_children(source regclass) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_inherits i JOIN pg_class c ON c.oid = i.inhrelid WHERE i.inhparent = source AND NOT c.relispartition);

CREATE OR REPLACE FUNCTION relay.has_deferrable_key(source regclass) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_constraint WHERE conrelid = source AND contype = 'p' AND condeferrable);

CREATE OR REPLACE FUNCTION relay.check_capture(source regclass, queue text, columns text[], via text) RETURNS void
LANGUAGE plpgsql AS $$
DECLARE
    unknown text := (
        SELECT string_agg(quote_nullable(name), ', ') FROM unnest(columns) name
        WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = source AND attname = name AND attnum > 0));
BEGIN
    PERFORM relay.check_queue_name(queue);
    IF NOT EXISTS (SELECT FROM relay.primary_key(source)) THEN
        PERFORM relay.refuse(format('%s has no primary key, which a capture needs as the message''s key', source));
    ELSIF relay.has_deferrable_key(source) THEN
        PERFORM relay.refuse(format('the primary key of %s is DEFERRABLE, so two transactions can change one key at once', source),
                             'Make it NOT DEFERRABLE.');
    ELSIF relay.has_children(source) THEN
        PERFORM relay.refuse(format('other tables inherit from %s, and its primary key does not cover their rows', source),
                             'Use declarative partitioning, or capture the children one by one.');
    ELSIF coalesce(columns, '{}') = '{}' THEN
        PERFORM relay.refuse('name the columns that may leave the database, as in columns => ARRAY[''id'', ''name'']');
    ELSIF unknown IS NOT NULL THEN
        PERFORM relay.refuse(format('%s has no column %s', source, unknown));
    ELSIF (SELECT relnamespace FROM pg_class WHERE oid = source) = 'relay'::regnamespace THEN
        PERFORM relay.refuse('the relay''s own tables cannot be captured');
    ELSIF row_security_active(source) THEN
        PERFORM relay.refuse(format('row security hides rows of %s from %I', source, current_user),
                             'Capture it as a role with BYPASSRLS.');
    ELSIF via = 'log' THEN
        PERFORM relay.check_log_capture(source, columns);
    ELSE
        PERFORM relay.refuse_virtual(source, columns);
    END IF;
END $$;

-- Why a capture's stream may not equal its table, if it may not. It reads only the catalog.
CREATE OR REPLACE FUNCTION relay.capture_misfit(c relay.captures) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN NOT EXISTS (SELECT FROM pg_class WHERE oid = c.source) THEN 'the table has been dropped'
        WHEN c.gap IS NOT NULL THEN c.gap
        WHEN EXISTS (SELECT FROM relay.bound_columns(c) WHERE name_now IS NULL)
             OR c.key_size IS NULL AND to_regproc(format('relay.capture_%s_row', c.number)) IS NULL
            THEN 'a captured column has been dropped'
        WHEN ARRAY(SELECT name_now FROM relay.bound_columns(c) WHERE is_key) <> ARRAY(SELECT name FROM relay.primary_key(c.source))
             AND c.key_size IS NOT NULL THEN 'its primary key has changed'
        WHEN relay.has_deferrable_key(c.source) THEN 'its primary key is DEFERRABLE'
        WHEN relay.has_children(c.source) THEN 'another table inherits from it, and that one''s rows are not sent'
        WHEN c.via = 'log' THEN relay.log_misfit(c)
        WHEN EXISTS (SELECT FROM relay.tables_of(c.source) part WHERE part = ANY (c.parts) AND 2 <> (
            SELECT count(*) FROM pg_trigger WHERE tgrelid = part AND tgenabled IN ('O', 'A')
              AND tgfoid IN (to_regproc(format('relay.capture_%s_send', c.number)), 'relay.refuse_truncate'::regproc)))
            THEN 'a trigger of the capture is gone or disabled'
    END;
END $$;

CREATE OR REPLACE FUNCTION relay.has_other_parts(c relay.captures) RETURNS boolean LANGUAGE sql STABLE
RETURN (SELECT NOT (parts @> c.parts AND parts <@ c.parts) FROM (SELECT ARRAY(SELECT relay.tables_of(c.source))) now (parts));

CREATE OR REPLACE FUNCTION relay.has_lost_its_slot(c relay.captures) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    RETURN c.via = 'log' AND (c.since IS NULL OR relay.slot_loss() IS NOT NULL);
END $$;

-- Whether the table is captured just so already, and all is well.
CREATE OR REPLACE FUNCTION relay.is_captured(source regclass, queue text, columns text[], envelope boolean, via text)
RETURNS boolean LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_variable
BEGIN
    RETURN EXISTS (
        SELECT FROM relay.captures c
        WHERE (c.source, c.queue, c.envelope, c.via) = (source, queue, envelope, via) AND c.columns @> columns AND c.columns <@ columns
          AND c.key_size IS NOT NULL AND relay.capture_misfit(c) IS NULL AND NOT (relay.has_other_parts(c) OR relay.has_lost_its_slot(c)));
END $$;

-- TRUNCATE sends nothing, so a trigger refuses it. The log at least shows it, unless it is of a partition.
CREATE OR REPLACE FUNCTION relay.guard_truncation(source regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    part regclass;
BEGIN
    FOR part IN SELECT t FROM relay.tables_of(source) t WHERE EXISTS (SELECT FROM pg_class WHERE oid = t) LOOP
        IF EXISTS (SELECT FROM relay.captures c WHERE part = ANY (c.parts) AND (c.via = 'trigger' OR part <> c.source)) THEN
            EXECUTE format('CREATE OR REPLACE TRIGGER relay_capture_truncate BEFORE TRUNCATE ON %s '
                           'EXECUTE FUNCTION relay.refuse_truncate()', part);
        ELSE
            EXECUTE format('DROP TRIGGER IF EXISTS relay_capture_truncate ON %s', part);
        END IF;
    END LOOP;
END $$;

-- Waits for the table's writers and backfills, and keeps them out until the transaction ends.
CREATE OR REPLACE FUNCTION relay.stop_writers(source regclass) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM pg_class WHERE oid = source) THEN
        EXECUTE format('LOCK TABLE %s IN EXCLUSIVE MODE', source);
    END IF;
END $$;

-- For one from the log, the caller has stopped the writers and waited until the log was read.
CREATE OR REPLACE FUNCTION relay.end_capture(c relay.captures) RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
    DELETE FROM relay.captures WHERE (source, queue) = (c.source, c.queue);
    DELETE FROM relay.unsent WHERE capture = c.number;
    PERFORM CASE c.via WHEN 'log' THEN relay.end_log_capture(c) ELSE relay.drop_trigger(c) END;
    PERFORM relay.guard_truncation(c.source);
END $$;

-- Takes the place of the table's capture to that queue, if it has one. The backfill stands if nothing was missed.
CREATE OR REPLACE FUNCTION relay.begin_capture(source regclass, queue text, columns text[], envelope boolean, via text)
RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
#variable_conflict use_variable
DECLARE
    old relay.captures;
    new relay.captures;
    is_continued boolean;
BEGIN
    PERFORM relay.check_capture(source, queue, columns, via), relay.stop_writers(source), relay.mend_counters();
    columns := ARRAY(SELECT name FROM unnest(columns) WITH ORDINALITY n (name, place) GROUP BY name ORDER BY min(place));
    SELECT * INTO old FROM relay.captures c WHERE (c.source, c.queue) = (source, queue) FOR UPDATE;
    is_continued := FOUND AND old.columns @> columns AND old.columns <@ columns AND old.envelope = envelope
                    AND relay.capture_misfit(old) IS NULL AND NOT relay.has_lost_its_slot(old);
    INSERT INTO relay.captures (source, queue, columns, envelope, via, era, key_size, parts, tag)
    SELECT source, '', columns, envelope, via, 0, count(*), ARRAY(SELECT relay.tables_of(source)), gen_random_uuid()
    FROM relay.primary_key(source) RETURNING * INTO new;
    IF is_continued THEN
        UPDATE relay.unsent SET capture = new.number WHERE capture = old.number;
        SELECT old.backfill_after, old.backfilled, old.backfill_done INTO new.backfill_after, new.backfilled, new.backfill_done;
    END IF;
    IF old.number IS NOT NULL THEN
        PERFORM relay.end_capture(old);
    END IF;
    UPDATE relay.captures c
    SET queue = queue, era = (SELECT s.era FROM relay.stream s),
        backfill_after = new.backfill_after, backfilled = new.backfilled, backfill_done = new.backfill_done
    WHERE c.number = new.number RETURNING * INTO new;
    PERFORM CASE via WHEN 'log' THEN relay.begin_log_capture(new) ELSE relay.add_trigger(new) END;
    PERFORM relay.guard_truncation(source);
END $$;

-- The table's captures: that to the queue, or with no queue all of them. It locks them.
CREATE OR REPLACE FUNCTION relay.captures_of(source regclass, queue text) RETURNS SETOF relay.captures LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    FOR attempt IN 1 .. 2 LOOP  -- the first misses one that is just being replaced
        RETURN QUERY SELECT * FROM relay.captures c WHERE c.source = source AND c.queue = coalesce(queue, c.queue)
                     ORDER BY c.number FOR UPDATE;
        IF FOUND THEN
            RETURN;
        END IF;
    END LOOP;
    PERFORM relay.refuse(format('%s is not captured%s', source, ' to the queue ' || quote_literal(queue)));
END $$;

CREATE OR REPLACE FUNCTION relay.is_from_log(source regclass, queue text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_variable
BEGIN
    RETURN EXISTS (SELECT FROM relay.captures c WHERE c.source = source AND c.queue = coalesce(queue, c.queue) AND c.via = 'log');
END $$;

-- Calling it again for the same queue replaces that capture.
CREATE OR REPLACE FUNCTION relay.capture(source regclass, queue text, columns text[], envelope boolean DEFAULT false)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF queue IS NOT NULL AND relay.is_from_log(source, queue) THEN
        PERFORM relay.refuse(format('%s is captured from the log, which must be read to its end first', source),
                             'Use the command `relay capture`.');
    ELSIF NOT relay.is_captured(source, queue, columns, envelope IS TRUE, 'trigger') THEN
        PERFORM relay.begin_capture(source, queue, columns, envelope IS TRUE, 'trigger');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION relay.uncapture(source regclass, queue text DEFAULT NULL) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF relay.is_from_log(source, queue) THEN
        PERFORM relay.refuse(format('%s is captured from the log, which must be read to its end first', source),
                             'Use the command `relay uncapture`.');
    END IF;
    PERFORM relay.stop_writers(source);
    PERFORM relay.end_capture(c) FROM relay.captures_of(source, queue) c;
END $$;

-- Gives a capture of release 0.1.0 today's trigger. False if a column has been renamed or dropped since.
CREATE OR REPLACE FUNCTION relay.renew_capture(c relay.captures) RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    body text := translate(pg_get_functiondef(to_regproc(format('relay.capture_%s_row', c.number))), ')', ',');
    is_as_named boolean := (
        SELECT bool_and(strpos(body, translate(format('%L, t.%1$I,', name), ')', ',')) > 0) FROM unnest(c.columns) name);
BEGIN
    IF is_as_named AND relay.capture_misfit(c) IS NULL AND NOT relay.has_other_parts(c) THEN
        PERFORM relay.begin_capture(c.source, c.queue, c.columns, false, 'trigger');
        RETURN true;
    END IF;
    RETURN false;
END $$;

CREATE OR REPLACE FUNCTION relay.estimate_rows(source regclass) RETURNS bigint LANGUAGE sql STABLE
RETURN (SELECT nullif(sum(greatest(reltuples, 0)), 0)::bigint FROM pg_class
        WHERE oid IN (SELECT relay.tables_of(source)) AND relkind = 'r');

CREATE OR REPLACE FUNCTION relay.capture_figures() RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'table', source::text, 'queue', queue, 'via', via, 'envelope', envelope, 'columns', columns,
            'backfill', CASE WHEN backfill_done THEN 'done' WHEN backfill_after IS NULL THEN 'not started' ELSE 'running' END,
            'backfilled', backfilled, 'estimated_rows', relay.estimate_rows(source)) ORDER BY source::text, queue), '[]')
        FROM relay.captures);
END $$;

CREATE OR REPLACE FUNCTION relay.capture_problems() RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT jsonb_build_object('table', c.source::text, 'to', c.queue, 'via', c.via, 'envelope', c.envelope, 'columns', ARRAY(
        -- A restore loses the slot and renumbers the columns, so then these may be others.
        SELECT name_now FROM relay.bound_columns(c) WHERE NOT (is_key OR name_now IS NULL OR relay.has_lost_its_slot(c)))) || problem
    FROM relay.captures c, LATERAL (
        SELECT jsonb_build_object('kind', 'capture_outdated', 'error', misfit,
                                  'is_dropped', NOT EXISTS (SELECT FROM pg_class WHERE oid = c.source))
        FROM coalesce(relay.capture_misfit(c), CASE WHEN relay.has_other_parts(c) THEN 'its partitions changed' END) misfit
        WHERE misfit IS NOT NULL
        UNION ALL
        (SELECT jsonb_build_object('kind', 'row_unsent', 'key', u.key, 'error', u.problem, 'count', count(*) OVER ())
         FROM relay.unsent u WHERE u.capture = c.number ORDER BY u.number LIMIT 5)
    ) found (problem)
    UNION ALL
    SELECT relay.slot_problems();
END $$;
