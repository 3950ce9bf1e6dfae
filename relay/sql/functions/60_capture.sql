-- Turning a table's changes into messages.
--
-- Each captured table gets a function with an SQL body, which PostgreSQL binds to columns and not to their names.
-- So a rename changes nothing, and dropping or retyping a captured column or the primary key is refused.
-- The trigger sends the row as it is now, not as the event had it: the application's own triggers, or a statement
-- that swaps keys, can make events arrive in another order than the changes.

CREATE OR REPLACE FUNCTION relay.primary_key(source regclass, OUT name text, OUT type text, OUT place bigint)
RETURNS SETOF record LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT a.attname::text, format_type(a.atttypid, a.atttypmod), k.place
    FROM pg_constraint c, unnest(c.conkey) WITH ORDINALITY k (number, place), pg_attribute a
    WHERE c.conrelid = source AND c.contype = 'p' AND a.attrelid = source AND a.attnum = k.number
    ORDER BY k.place;
END;

-- The version comes from a sequence while the row is locked, so it rises for its key. A time would not.
CREATE OR REPLACE FUNCTION relay.send_change(queue text, key text, payload jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO relay.outbox (queue, key, payload, tombstone, headers)
    VALUES (queue, key, payload, payload IS NULL, jsonb_build_object('version', nextval('relay.seq')::text));
END $$;

-- After DROP COLUMN ... CASCADE, or under forced row security, writes and the stream go on by column name.
CREATE OR REPLACE FUNCTION relay.change_by_name(
    source regclass, "row" jsonb, keys text[], columns text[], OUT key text, OUT payload jsonb
) LANGUAGE plpgsql STRICT AS $$
BEGIN
    IF NOT "row" ?& keys THEN
        PERFORM relay.refuse(format('the captured table %s has lost its key columns %s', source, keys),
                             'Call relay.capture() again, or relay.uncapture().');
    END IF;
    RAISE WARNING 'relay: the capture of % no longer fits the table; call relay.capture() again', source;
    key := CASE WHEN cardinality(keys) = 1 THEN "row" ->> keys[1]
                ELSE (SELECT jsonb_agg("row" -> name)::text FROM unnest(keys) name) END;
    payload := (SELECT coalesce(jsonb_object_agg(name, "row" -> name), '{}') FROM unnest(columns) name WHERE "row" ? name);
END $$;

CREATE OR REPLACE FUNCTION relay.refuse_truncate() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_trigger WHERE tgrelid = TG_RELID AND tgname = 'relay_capture') THEN
        RETURN NULL;  -- a partition that has been detached
    END IF;
    RAISE EXCEPTION 'relay: % is captured, and TRUNCATE would remove its rows without a message', TG_RELID::regclass
    USING HINT = 'Use DELETE, or call relay.uncapture() first.', ERRCODE = 'feature_not_supported';
END $$;

CREATE OR REPLACE FUNCTION relay.tables_of(source regclass) RETURNS SETOF regclass LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT source UNION SELECT relid FROM pg_partition_tree(source);
END;

CREATE OR REPLACE FUNCTION relay.drop_capture_functions(source regclass) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    function regprocedure;
BEGIN
    FOR function IN
        SELECT p.oid FROM relay.captures c, pg_proc p
        WHERE c.source = drop_capture_functions.source AND p.pronamespace = 'relay'::regnamespace
          AND p.proname LIKE format('capture\_%s\_%%', c.number)
    LOOP
        EXECUTE format('DROP FUNCTION %s CASCADE', function);
    END LOOP;
END $$;

-- Runs with the caller's rights: it must own the table and the relay schema. Calling it again replaces the capture.
CREATE OR REPLACE FUNCTION relay.capture(source regclass, queue text, columns text[]) RETURNS void
LANGUAGE plpgsql SET client_min_messages = warning AS $capture$
DECLARE
    keys text[] := ARRAY(SELECT name FROM relay.primary_key(source));
    key_list text := (SELECT string_agg(format('t.%I', name), ', ') FROM unnest(keys) name);
    -- The same value must give the same text whatever the writer's session has set.
    settings text := 'SET search_path = pg_catalog, pg_temp SET timezone = ''UTC'' SET extra_float_digits = 1 '
                     'SET intervalstyle = iso_8601 SET bytea_output = hex SET datestyle = ISO SET row_security = off';
    key_of text := format(
        CASE WHEN cardinality(keys) = 1 THEN 'to_jsonb(%s) #>> ''{}''' ELSE 'jsonb_build_array(%s)::text' END,
        (SELECT string_agg('%1$s.' || replace(quote_ident(name), '%', '%%'), ', ') FROM unnest(keys) name));
    unknown text;
    prefix text;
    part regclass;
BEGIN
    PERFORM relay.check_queue_name(queue);
    SELECT string_agg(quote_nullable(name), ', ') INTO unknown FROM unnest(columns) name
    WHERE NOT EXISTS (SELECT FROM pg_attribute WHERE attrelid = source AND attname = name AND attnum > 0);
    IF keys = '{}' THEN
        PERFORM relay.refuse(format('%s has no primary key, which a capture needs as the message''s key', source));
    ELSIF coalesce(columns, '{}') = '{}' THEN
        PERFORM relay.refuse('name the columns that may leave the database, as in columns => ARRAY[''id'', ''name'']');
    ELSIF unknown IS NOT NULL THEN
        PERFORM relay.refuse(format('%s has no column %s', source, unknown));
    ELSIF (SELECT relnamespace FROM pg_class WHERE oid = source) = 'relay'::regnamespace THEN
        PERFORM relay.refuse('the relay''s own tables cannot be captured');
    ELSIF row_security_active(source) THEN
        PERFORM relay.refuse(format('row security hides rows of %s from %I', source, current_user),
                             'Call relay.capture() as a role with BYPASSRLS.');
    END IF;

    EXECUTE format('LOCK TABLE %s IN SHARE ROW EXCLUSIVE MODE', source);
    PERFORM relay.drop_capture_functions(source), relay.mend_counters();
    DELETE FROM relay.captures c
    WHERE c.source = capture.source AND (c.queue, c.columns) <> (capture.queue, capture.columns);  -- and its backfill
    INSERT INTO relay.captures (source, queue, columns, tables)
    VALUES (source, queue, columns, (SELECT count(*) FROM relay.tables_of(source)))
    ON CONFLICT ON CONSTRAINT captures_pkey DO UPDATE SET tables = excluded.tables;
    prefix := (SELECT 'relay.capture_' || number FROM relay.captures c WHERE c.source = capture.source);

    EXECUTE format(
        'CREATE FUNCTION %1$s_row(relay_row %2$s) RETURNS TABLE (key text, payload jsonb) LANGUAGE sql STABLE '
        'BEGIN ATOMIC SELECT %3$s, (SELECT %5$s FROM %2$s t WHERE %6$s '
        'AND %4$s = (%3$s) '  -- 1.0 and 1.00 are one key to the table, and two to Kafka
        -- A snapshot that lasts can show a row that another transaction has deleted beside this one's own.
        'AND (t.xmax = 0 OR current_setting(''transaction_isolation'') = ''read committed'' OR age(t.xmin) <= 0) '
        'LIMIT 1); END',
        prefix, source, format(key_of, '($1)'), format(key_of, 't'),
        (SELECT string_agg(format('jsonb_build_object(%s)', pairs), ' || ') FROM (
            SELECT string_agg(format('%L, t.%1$I', name), ', ') AS pairs
            FROM unnest(columns) WITH ORDINALITY c (name, place) GROUP BY place / 50) fifty),  -- 100 arguments at most
        (SELECT string_agg(format('t.%I = ($1).%1$I', name), ' AND ') FROM unnest(keys) name));
    -- Never called. Its GROUP BY is valid only through the primary key, so PostgreSQL guards that key.
    IF EXISTS (SELECT FROM pg_constraint WHERE conrelid = source AND contype = 'p' AND NOT condeferrable) THEN
        EXECUTE format('CREATE FUNCTION %s_key() RETURNS tid LANGUAGE sql RETURN (SELECT t.ctid FROM %s t GROUP BY %s)',
                       prefix, source, key_list);
    END IF;
    EXECUTE format('CREATE FUNCTION %s_send() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER %s AS %L',
        prefix, settings, format($body$
        DECLARE
            old_key text;
            old_payload jsonb;
            new_key text;
            new_payload jsonb;
        BEGIN
            BEGIN
                IF TG_OP <> 'DELETE' THEN
                    SELECT * INTO new_key, new_payload FROM %1$s_row(NEW);
                END IF;
                IF TG_OP <> 'INSERT' THEN
                    SELECT * INTO old_key, old_payload FROM %1$s_row(OLD) WHERE key IS DISTINCT FROM new_key;
                END IF;
            EXCEPTION WHEN undefined_function OR insufficient_privilege THEN
                SELECT * INTO new_key, new_payload FROM relay.change_by_name(TG_RELID, to_jsonb(NEW), %3$L, %4$L);
                SELECT key INTO old_key FROM relay.change_by_name(TG_RELID, to_jsonb(OLD), %3$L, '{}')
                WHERE key IS DISTINCT FROM new_key;
            END;
            IF old_key IS NOT NULL THEN
                PERFORM relay.send_change(%2$L, old_key, old_payload);
            END IF;
            IF new_key IS NOT NULL THEN
                PERFORM relay.send_change(%2$L, new_key, new_payload);
            END IF;
            RETURN NULL;
        END $body$, prefix, queue, keys, columns));
    EXECUTE format('REVOKE ALL ON FUNCTION %1$s_send, %1$s_row FROM PUBLIC', prefix);
    EXECUTE format('CREATE TRIGGER relay_capture AFTER INSERT OR UPDATE OR DELETE ON %s '
                   'FOR EACH ROW EXECUTE FUNCTION %s_send()', source, prefix);
    FOR part IN SELECT relay.tables_of(source) LOOP
        EXECUTE format('CREATE OR REPLACE TRIGGER relay_capture_truncate BEFORE TRUNCATE ON %s '
                       'EXECUTE FUNCTION relay.refuse_truncate()', part);
    END LOOP;
END $capture$;

CREATE OR REPLACE FUNCTION relay.captured(source regclass) RETURNS relay.captures LANGUAGE plpgsql AS $$
DECLARE
    c relay.captures;
BEGIN
    SELECT * INTO c FROM relay.captures WHERE captures.source = captured.source FOR UPDATE;
    IF NOT FOUND THEN
        PERFORM relay.refuse(format('%s is not captured', source), 'Call relay.capture() first.');
    END IF;
    RETURN c;
END $$;

CREATE OR REPLACE FUNCTION relay.uncapture(source regclass) RETURNS void
LANGUAGE plpgsql SET client_min_messages = warning AS $$
DECLARE
    part regclass;
BEGIN
    PERFORM relay.captured(source);
    PERFORM relay.drop_capture_functions(source);
    FOR part IN SELECT relay.tables_of(source) LOOP
        EXECUTE format('DROP TRIGGER IF EXISTS relay_capture_truncate ON %s', part);
    END LOOP;
    DELETE FROM relay.captures c WHERE c.source = uncapture.source;
END $$;

-- Sends the next rows of a captured table, and remembers how far it got in the same transaction. It locks them FOR
-- SHARE first, so none can follow its own tombstone; it gives way to a writer long before a deadlock could be found.
CREATE OR REPLACE FUNCTION relay.backfill(
    source regclass, rows integer DEFAULT 1000, restart boolean DEFAULT false, OUT sent bigint, OUT done boolean
) LANGUAGE plpgsql SET lock_timeout = '100ms' SET timezone = 'UTC' SET extra_float_digits = 1
SET intervalstyle = iso_8601 SET bytea_output = hex SET datestyle = ISO SET row_security = off SET jit = off AS $$
DECLARE
    c relay.captures := relay.captured(source);
    keys text;
    texts text;
    low text;
    high text;
    last text[];
    range text;
    locked text[];
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM relay.refuse('a backfill must run at the READ COMMITTED isolation level');
    ELSIF restart THEN
        SELECT NULL, 0, false INTO c.backfill_after, c.backfilled, c.backfill_done;
    END IF;
    IF NOT c.backfill_done THEN
        SELECT string_agg(format('t.%I', name), ', '), string_agg(format('t.%I::text', name), ', '),
               string_agg(format('$1[%s]::%s', place, type), ', '), string_agg(format('$2[%s]::%s', place, type), ', ')
        INTO keys, texts, low, high FROM relay.primary_key(source);
        range := CASE WHEN c.backfill_after IS NULL THEN 'true' ELSE format('(%s) > (%s)', keys, low) END;
        -- The end of the batch is found without locks: a locking read follows a row whose key has just changed.
        EXECUTE format('SELECT ARRAY[%s] FROM %s t WHERE %s ORDER BY %s OFFSET %s LIMIT 1',
                       texts, source, range, keys, rows - 1)
        INTO last USING c.backfill_after;
        IF last IS NOT NULL THEN
            range := format('%s AND (%s) <= (%s)', range, keys, high);
        END IF;
        EXECUTE format('SELECT array_agg(r.key) FROM (SELECT t.*::%2$s AS whole FROM %2$s t WHERE %3$s FOR SHARE) l, '
                       'relay.capture_%1$s_row(l.whole) r', c.number, source, range)
        INTO locked USING c.backfill_after, last;
        EXECUTE format('SELECT count(relay.send_change($3, r.key, r.payload)::text) '
                       'FROM %2$s t, relay.capture_%1$s_row(t.*) r WHERE %3$s AND (r.key IN (SELECT unnest($4))) IS TRUE',
                       c.number, source, range)
        INTO sent USING c.backfill_after, last, c.queue, locked;
        UPDATE relay.captures SET backfill_after = last, backfilled = c.backfilled + sent, backfill_done = last IS NULL
        WHERE captures.source = c.source RETURNING * INTO c;
    END IF;
    sent := c.backfilled;
    done := c.backfill_done;
END $$;
