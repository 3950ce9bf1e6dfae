-- Capture by trigger.
--
-- Each column is read through a function with an SQL body, which PostgreSQL binds to the column and inlines. So a rename
-- changes nothing, and dropping or retyping a captured column or the primary key is refused.

CREATE OR REPLACE FUNCTION relay.refuse_truncate() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF EXISTS (SELECT FROM relay.captures c WHERE TG_RELID IN (SELECT relay.tables_of(c.source))) THEN  -- not if detached
        RAISE EXCEPTION 'relay: % is captured, and TRUNCATE would remove its rows without a message', TG_RELID::regclass
        USING HINT = 'Use DELETE, or end the capture first.', ERRCODE = 'feature_not_supported';
    END IF;
    RETURN NULL;
END $$;

-- The same value must give the same text whatever the writer's session has set. Each setting costs each write, so a
-- trigger has only those that its columns' types can need.
CREATE OR REPLACE FUNCTION relay.trigger_settings(c relay.captures) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT 'SET search_path = pg_catalog, pg_temp SET enable_seqscan = off SET row_security = off '
               || coalesce(string_agg('SET ' || setting, ' '), '')
        FROM (VALUES ('timezone = ''UTC''', '{timestamptz}'::regtype[]), ('extra_float_digits = 1', '{float4,float8}'),
                     ('intervalstyle = iso_8601', '{interval}'), ('bytea_output = hex', '{bytea}'), ('datestyle = ISO', '{}')
        ) settings (setting, types)
        WHERE EXISTS (SELECT FROM relay.bound_columns(c) b WHERE b.type = ANY (types) OR b.type <> ALL (
            '{bool,int2,int4,int8,numeric,text,varchar,bpchar,uuid,json,jsonb,date,timestamp,timestamptz,float4,float8,interval,bytea}'::regtype[])));
END $$;

-- A statement's triggers fire at its end, and by then the application's own triggers or functions may have changed the
-- row again, and that change may have been sent. So a change is passed over if the table no longer agrees with it.
-- Reading takes predicate locks, so it is avoided: a row with no xmax is surely the latest, and any other is looked for
-- by its address. Only a deleted key needs the index.
CREATE OR REPLACE FUNCTION relay.trigger_body(c relay.captures) RETURNS text LANGUAGE plpgsql STABLE AS $function$
DECLARE
    prefix text := 'relay.capture_' || c.number;
    old record := relay.row_expressions(c, prefix || '_%1$s(OLD)');
    new record := relay.row_expressions(c, prefix || '_%1$s(NEW)');
BEGIN
    RETURN format($body$
        DECLARE
            old_key text; old_row jsonb; old_problem text;
            new_key text; new_row jsonb; new_problem text;
            is_overtaken boolean;
            is_sent boolean;
        BEGIN
            BEGIN
                IF TG_OP <> 'INSERT' THEN
                    old_key := %2$s;
                    %3$s
                END IF;
                IF TG_OP <> 'DELETE' THEN
                    new_key := %4$s;
                    new_row := %5$s;
                END IF;
            EXCEPTION WHEN undefined_function OR data_exception OR program_limit_exceeded THEN
                SELECT * INTO old_key, old_row, old_problem FROM relay.read_row(%1$s, OLD);
                SELECT * INTO new_key, new_row, new_problem FROM relay.read_row(%1$s, NEW);
                IF coalesce(old_problem, new_problem) IS NULL THEN
                    RAISE WARNING 'relay: the capture of %% no longer fits the table; call relay.capture() again', TG_RELID::regclass;
                END IF;
            END;
            %6$s
            RETURN NULL;
        END $body$,
        c.number, old.key, CASE WHEN c.envelope THEN format('old_row := %s;', old.payload) END,
        new.key, new.payload,
        -- The version is taken while the row is locked, so it rises for its key. A time would not.
        format(CASE WHEN c.envelope THEN $sends$
            IF old_key = new_key THEN
                is_sent := relay.send_change(%2$s, %3$L, 'update', new_key, relay.envelope('update', old_row, new_row)::text,
                                             %4$s + nextval('relay.seq'), coalesce(new_problem, old_problem));
                RETURN NULL;
            END IF;
            IF old_key IS NOT NULL THEN
                is_sent := relay.send_change(%2$s, %3$L, 'delete', old_key, relay.envelope('delete', old_row, NULL)::text,
                                             %4$s + nextval('relay.seq'), old_problem);
            END IF;
            IF new_key IS NOT NULL THEN
                is_sent := relay.send_change(%2$s, %3$L, 'insert', new_key, relay.envelope('insert', NULL, new_row)::text,
                                             %4$s + nextval('relay.seq'), new_problem);
            END IF; $sends$
        ELSE $sends$
            IF NEW.xmax <> 0 OR old_key <> new_key OR TG_OP = 'DELETE' THEN
                BEGIN
                    IF old_key <> new_key OR TG_OP = 'DELETE' THEN
                        -- A snapshot that lasts can still show a row that another transaction has deleted.
                        PERFORM FROM %1$s_find(OLD) f WHERE f.key = old_key AND age(f.writer) <= 0;
                        old_key := CASE WHEN NOT FOUND THEN old_key END;
                    END IF;
                    IF NEW.xmax <> 0 THEN
                        PERFORM FROM %1$s_find(NEW) f WHERE f.address = NEW.ctid;
                        is_overtaken := NOT FOUND;
                    END IF;
                EXCEPTION WHEN undefined_function OR insufficient_privilege THEN  -- row security has been forced
                    is_overtaken := false;
                END;
                IF old_key <> new_key OR TG_OP = 'DELETE' AND old_key IS NOT NULL THEN
                    is_sent := relay.send_change(%2$s, %3$L, 'delete', old_key, NULL, %4$s + nextval('relay.seq'), NULL);
                END IF;
            END IF;
            IF new_key IS NOT NULL AND is_overtaken IS NOT TRUE THEN
                is_sent := relay.send_change(%2$s, %3$L, CASE WHEN old_key = new_key THEN 'update' ELSE 'insert' END, new_key,
                                             new_row::text, %4$s + nextval('relay.seq'), new_problem);
            END IF; $sends$
        END, prefix, c.number, c.queue, relay.first_version(c.era)));
END $function$;

CREATE OR REPLACE FUNCTION relay.add_trigger(c relay.captures) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    prefix text := 'relay.capture_' || c.number;
    keys text[] := ARRAY(SELECT name FROM relay.primary_key(c.source));
    bound record;
BEGIN
    FOR bound IN
        SELECT n.place, n.name, a.atttypid::regtype AS type FROM unnest(keys || c.columns) WITH ORDINALITY n (name, place)
        JOIN pg_attribute a ON a.attrelid = c.source AND a.attname = n.name
    LOOP
        EXECUTE format('CREATE FUNCTION %s_%s(%s) RETURNS %s LANGUAGE sql IMMUTABLE RETURN ($1).%I',
                       prefix, bound.place, relay.row_type(c.source), bound.type, bound.name);
    END LOOP;
    EXECUTE format(
        'CREATE FUNCTION %s_find(relay_row %s) RETURNS TABLE (address tid, writer xid, key text) LANGUAGE sql STABLE '
        'BEGIN ATOMIC SELECT t.ctid, t.xmin, %s FROM %s t WHERE %s; END',
        prefix, relay.row_type(c.source), (relay.row_expressions(c, 't.%2$I')).key, c.source,
        (SELECT string_agg(format('t.%I = ($1).%1$I', name), ' AND ') FROM unnest(keys) name));
    -- Never called. Its GROUP BY is valid only through the primary key, so PostgreSQL guards that key.
    EXECUTE format('CREATE FUNCTION %s_key() RETURNS tid LANGUAGE sql RETURN (SELECT t.ctid FROM %s t GROUP BY %s)',
                   prefix, c.source, (SELECT string_agg(format('t.%I', name), ', ') FROM unnest(keys) name));
    EXECUTE format('CREATE FUNCTION %s_send() RETURNS trigger LANGUAGE plpgsql SECURITY DEFINER %s AS %L',
                   prefix, relay.trigger_settings(c), relay.trigger_body(c));
    -- Whoever adds a partition copies the trigger to it, and needs the right for that.
    EXECUTE format('REVOKE ALL ON FUNCTION %1$s_send FROM PUBLIC; GRANT EXECUTE ON FUNCTION %1$s_send TO %2$s',
                   prefix, (SELECT relowner::regrole FROM pg_class WHERE oid = c.source));
    -- Triggers fire in the order of their names, and this one comes before those in lower case.
    EXECUTE format('CREATE TRIGGER _relay_capture_%s AFTER INSERT OR UPDATE OR DELETE ON %s FOR EACH ROW EXECUTE FUNCTION %s_send()',
                   c.number, c.source, prefix);
END $$;

CREATE OR REPLACE FUNCTION relay.drop_trigger(c relay.captures) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    function regprocedure;
BEGIN
    FOR function IN
        SELECT oid FROM pg_proc WHERE pronamespace = 'relay'::regnamespace AND proname LIKE format('capture\_%s\_%%', c.number)
    LOOP
        EXECUTE format('DROP FUNCTION %s CASCADE', function);
    END LOOP;
END $$;

-- The triggers that release 0.1.0 made call these two. They belong to whoever captured, so a migration cannot replace them.
CREATE OR REPLACE FUNCTION relay.send_change(queue text, key text, payload jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO relay.outbox (queue, key, payload, tombstone, headers)
    VALUES (queue, key, payload, payload IS NULL, jsonb_build_object('version', nextval('relay.seq')::text));
END $$;

-- It sends nothing, since by now a name may be another column's.
CREATE OR REPLACE FUNCTION relay.change_by_name(
    source regclass, "row" jsonb, keys text[], columns text[], OUT key text, OUT payload jsonb
) LANGUAGE plpgsql STRICT AS $$
BEGIN
    RAISE WARNING 'relay: the capture of % no longer fits the table, and has stopped; call relay.capture() again', source;
END $$;
