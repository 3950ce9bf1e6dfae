-- Setting up capture from the log: one publication and one slot for the database, and REPLICA IDENTITY FULL for each
-- table, without which an update leaves out the large values that it has not changed.

-- How to_jsonb() treats a type: the `kind` is array, record, text, cast, or one of the names below.
CREATE OR REPLACE FUNCTION relay.describe_type(type oid) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    t pg_type := (SELECT p FROM pg_type p WHERE oid = type);
BEGIN
    RETURN CASE
        WHEN t.typtype = 'd' THEN relay.describe_type(t.typbasetype)
        WHEN type = ANY ('{bool,int2,int4,int8,float4,float8,numeric,timestamp,timestamptz,json,jsonb,int2vector,oidvector}'::regtype[])
            THEN jsonb_build_object('kind', t.typname)
        WHEN t.typsubscript = 'array_subscript_handler'::regproc THEN jsonb_build_object(
            'kind', 'array', 'of', relay.describe_type(t.typelem), 'delimiter', (SELECT typdelim FROM pg_type WHERE oid = t.typelem))
        WHEN t.typtype = 'c' THEN jsonb_build_object('kind', 'record', 'fields', ARRAY(
            SELECT jsonb_build_array(attname, relay.describe_type(atttypid)) FROM pg_attribute
            WHERE attrelid = t.typrelid AND attnum > 0 AND NOT attisdropped ORDER BY attnum))
        WHEN EXISTS (SELECT FROM pg_cast WHERE castsource = type AND casttarget = 'json'::regtype AND castmethod = 'f')
            THEN jsonb_build_object('kind', CASE t.typname WHEN 'hstore' THEN 'hstore' ELSE 'cast' END)
        ELSE '{"kind": "text"}'
    END;
END $$;

-- The columns that the log has of a table: each one's name by its number. Generated ones are there from PostgreSQL 18 on.
CREATE OR REPLACE FUNCTION relay.layout(source regclass) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT coalesce(jsonb_object_agg(attnum, attname), '{}') FROM pg_attribute
        WHERE attrelid = source AND attnum > 0 AND NOT attisdropped AND (attgenerated = '' OR attgenerated = 's' AND EXISTS (
            SELECT FROM pg_publication p WHERE pubname = 'outbox_relay' AND to_jsonb(p) ->> 'pubgencols' = 's')));
END $$;

-- Why the table's updates and deletes would fail under REPLICA IDENTITY FULL, if they would.
CREATE OR REPLACE FUNCTION relay.full_identity_obstacle(source regclass, leaving_out name DEFAULT '') RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    parts oid[] := ARRAY(SELECT relay.tables_of(source));
    generated "char"[] := ARRAY(SELECT attgenerated FROM pg_attribute WHERE attrelid = ANY (parts) AND NOT attisdropped);
BEGIN
    RETURN coalesce(
        CASE WHEN 'v' = ANY (generated) THEN 'it has a virtual generated column' END,
        (SELECT format('the publication %I has a column list for it', p.pubname)
         FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
         WHERE r.prrelid = ANY (parts) AND to_jsonb(r) -> 'prattrs' <> 'null' AND (p.pubupdate OR p.pubdelete) LIMIT 1),
        (SELECT format('the publication %I leaves out its generated columns', p.pubname)
         FROM pg_publication p JOIN pg_publication_tables t USING (pubname)
         WHERE 's' = ANY (generated) AND to_jsonb(p) ->> 'pubgencols' = 'n' AND (p.pubupdate OR p.pubdelete) AND p.pubname <> leaving_out
           AND (t.schemaname, t.tablename) IN (
               SELECT n.nspname, c.relname FROM pg_class c JOIN pg_namespace n ON n.oid = c.relnamespace WHERE c.oid = ANY (parts))
         LIMIT 1));
END $$;

-- What to change so that the role may read the log, if anything.
CREATE OR REPLACE FUNCTION relay.check_log_access(role name) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('wal_level') <> 'logical' THEN
        PERFORM relay.refuse(format('capture from the log needs wal_level = logical, and it is %s', current_setting('wal_level')),
            'Run ALTER SYSTEM SET wal_level = logical (Amazon RDS: set rds.logical_replication = 1), and restart PostgreSQL.');
    ELSIF NOT EXISTS (SELECT FROM pg_roles WHERE rolname = role AND (rolreplication OR rolsuper)
                                              OR rolname = 'rds_replication' AND pg_has_role(role, oid, 'USAGE')) THEN
        PERFORM relay.refuse(format('the role %I may not read the log', role),
            format('Run ALTER ROLE %I REPLICATION (Amazon RDS: GRANT rds_replication TO %1$I).', role));
    END IF;
END $$;

CREATE OR REPLACE FUNCTION relay.check_log_capture(source regclass, columns text[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    by_trigger CONSTANT text := 'Capture it by trigger.';
    obstacle text := relay.full_identity_obstacle(source, 'outbox_relay');  -- which is made anew if it is to blame
    unreadable text := (
        SELECT string_agg(format('%I', attname), ', ') FROM pg_attribute
        WHERE attrelid = source AND attname = ANY (columns || ARRAY(SELECT name FROM relay.primary_key(source)))
          AND (attgenerated <> '' AND current_setting('server_version_num')::integer < 180000
               OR relay.describe_type(atttypid) @? '$.** ? (@.kind == "cast")'));
BEGIN
    PERFORM relay.check_log_access(current_user);
    IF NOT relay.is_utf8() THEN
        PERFORM relay.refuse(format('capture from the log needs a database in UTF8, and this one is in %s', getdatabaseencoding()), by_trigger);
    ELSIF NOT has_database_privilege(current_database(), 'CREATE') AND NOT EXISTS (SELECT FROM pg_publication WHERE pubname = 'outbox_relay') THEN
        PERFORM relay.refuse(format('the role %I may not create a publication', current_user),
                             format('Run GRANT CREATE ON DATABASE %I TO %I.', current_database(), current_user));
    ELSIF (SELECT relispartition FROM pg_class WHERE oid = source) THEN
        PERFORM relay.refuse(format('%s is a partition', source), format('Capture %s.', pg_partition_root(source)));
    ELSIF EXISTS (SELECT FROM pg_class WHERE oid IN (SELECT relay.tables_of(source)) AND relpersistence <> 'p') THEN
        PERFORM relay.refuse(format('%s is unlogged, in whole or in part', source), by_trigger);
    ELSIF obstacle IS NOT NULL THEN
        PERFORM relay.refuse(format('updates of %s would fail under REPLICA IDENTITY FULL: %s', source, obstacle), by_trigger);
    ELSIF unreadable IS NOT NULL THEN
        PERFORM relay.refuse(format('the log cannot give the column %s of %s, which is generated or has a JSON form of its own',
                                    unreadable, source), 'Leave it out, or capture the table by trigger.');
    END IF;
END $$;

CREATE OR REPLACE FUNCTION relay.is_published(source regclass) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_publication_rel r JOIN pg_publication p ON p.oid = r.prpubid
               WHERE p.pubname = 'outbox_relay' AND r.prrelid = source);

-- The captured columns' types, with whatever of their modifiers can change a value.
CREATE OR REPLACE FUNCTION relay.column_types(c relay.captures) RETURNS text[] LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN ARRAY(SELECT type || CASE WHEN type = 'varchar'::regtype THEN '' ELSE ' ' || modifier END FROM relay.bound_columns(c));
END $$;

CREATE OR REPLACE FUNCTION relay.log_misfit(c relay.captures) RETURNS text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN CASE
        WHEN NOT relay.is_published(c.source) THEN 'it is no longer in the publication outbox_relay'
        WHEN relay.column_types(c) <> c.types THEN 'a captured column has been given another type'
        WHEN (SELECT relispartition FROM pg_class WHERE oid = c.source) THEN 'it has become a partition of another table'
        WHEN EXISTS (SELECT FROM pg_class WHERE oid = ANY (c.parts) AND relreplident <> 'f') THEN 'its replica identity is no longer FULL'
        WHEN EXISTS (SELECT FROM pg_class WHERE oid = ANY (c.parts) AND relpersistence <> 'p') THEN 'a partition is unlogged'
        ELSE 'its updates fail under REPLICA IDENTITY FULL: ' || relay.full_identity_obstacle(c.source)
    END;
END $$;

-- The slot, if it is this database's. A copy of the database knows its name too.
CREATE OR REPLACE FUNCTION relay.own_slot(OUT name name, OUT is_active boolean, OUT is_lost boolean, OUT confirmed pg_lsn, OUT held_from pg_lsn)
RETURNS SETOF record LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT r.slot_name, r.active, r.wal_status IS NOT DISTINCT FROM 'lost', r.confirmed_flush_lsn, r.restart_lsn
    FROM relay.stream s JOIN pg_replication_slots r ON r.slot_name = s.slot AND r.database = current_database();
END $$;

-- Why the log can no longer be read from where it was left, if it cannot. A reader confirms a position to the slot only
-- once it is recorded, so a slot that is further on has been read by another. It is read first, since it knows no snapshot.
CREATE OR REPLACE FUNCTION relay.slot_loss() RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    slot record;
    s relay.stream;
BEGIN
    SELECT * INTO slot FROM relay.own_slot();
    SELECT * INTO s FROM relay.stream;
    RETURN CASE
        WHEN s.lsn IS NULL THEN 'it has not been made'
        WHEN slot.name IS NULL THEN 'it has been dropped, or was left behind by a failover or a restore'
        WHEN slot.is_lost THEN 'PostgreSQL has removed the WAL that it needed, as max_slot_wal_keep_size lets it'
        WHEN slot.confirmed > s.lsn AND NOT slot.is_active THEN 'something else has read from it'
        WHEN NOT EXISTS (SELECT FROM pg_publication p WHERE oid = s.publication AND pubname = 'outbox_relay' AND pubinsert AND pubupdate AND pubdelete
                         AND pubtruncate AND pubviaroot AND to_jsonb(p) ->> 'pubgencols' IS DISTINCT FROM 'n')
            THEN 'the publication outbox_relay has been dropped, changed or restored'
    END;
END $$;

CREATE OR REPLACE FUNCTION relay.slot_figures() RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN (
        SELECT jsonb_build_object(
            'name', s.slot, 'relay', (SELECT name FROM relay.relays WHERE id = s.reader AND o.is_active),
            'lag_bytes', greatest(0, pg_current_wal_lsn() - s.lsn), 'held_bytes', pg_current_wal_lsn() - o.held_from,
            'loss', relay.slot_loss())
        FROM relay.stream s LEFT JOIN relay.own_slot() o ON true WHERE s.slot IS NOT NULL);
END $$;

CREATE OR REPLACE FUNCTION relay.slot_problems() RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    much_wal CONSTANT bigint := 2 ^ 30;
    slot jsonb := relay.slot_figures();
BEGIN
    RETURN QUERY
    SELECT slot || jsonb_build_object('kind', kind) FROM (SELECT CASE
        WHEN NOT EXISTS (SELECT FROM relay.captures WHERE via = 'log') THEN 'slot_unused'
        WHEN slot ->> 'loss' IS NOT NULL THEN 'slot_lost'
        WHEN slot ->> 'relay' IS NULL THEN 'slot_unread'
        WHEN (slot -> 'held_bytes')::bigint > much_wal THEN 'slot_behind'
    END) found (kind) WHERE slot IS NOT NULL AND kind IS NOT NULL;
END $$;

-- A slot is made and dropped outside any transaction, so each takes steps. Whichever step is the last to be taken, the
-- slot's name is on record.

-- Stops the reader, and with it every capture that is left. Returns the slot to drop, if there is one.
CREATE OR REPLACE FUNCTION relay.stop_stream() RETURNS name LANGUAGE plpgsql AS $$
BEGIN
    UPDATE relay.stream SET lsn = NULL, reader = NULL;
    UPDATE relay.captures SET since = NULL, gap = 'the slot was lost, and its changes have not been sent since' WHERE via = 'log';
    RETURN (SELECT name FROM relay.own_slot());
END $$;

CREATE OR REPLACE FUNCTION relay.forget_slot() RETURNS void LANGUAGE plpgsql SET client_min_messages = warning AS $$
BEGIN
    DROP PUBLICATION IF EXISTS outbox_relay;
    UPDATE relay.stream SET slot = NULL;
END $$;

-- The publication must be older than the slot. Pauses and pull queues are in it so that the reader hears of them before
-- any change that follows them.
CREATE OR REPLACE FUNCTION relay.plan_slot() RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    -- Room for the numbers that were used after the last position was recorded.
    margin CONSTANT bigint := 1000000000;
BEGIN
    EXECUTE 'CREATE PUBLICATION outbox_relay FOR TABLE relay.log_notes, relay.pauses, relay.queues WITH (publish_via_partition_root'
        || CASE WHEN current_setting('server_version_num')::integer >= 180000 THEN ', publish_generated_columns = stored)' ELSE ')' END;
    UPDATE relay.stream
    SET publication = (SELECT oid FROM pg_publication WHERE pubname = 'outbox_relay'),
        slot = 'outbox_relay_' || left(replace(gen_random_uuid()::text, '-', ''), 12), counted = handled + margin, handled = handled + margin;
END $$;

-- It waits for the transactions that are writing now. From PostgreSQL 17 on, a standby can keep a copy of the slot.
CREATE OR REPLACE FUNCTION relay.create_slot() RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    EXECUTE format('SELECT pg_create_logical_replication_slot(%L, ''pgoutput''%s)', (SELECT slot FROM relay.stream),
                   CASE WHEN current_setting('server_version_num')::integer >= 170000 THEN ', failover => true' END);
    UPDATE relay.stream SET lsn = (SELECT confirmed FROM relay.own_slot());
END $$;

-- Tells the reader to look at the captures again. Returns a position that is past all that was committed before.
CREATE OR REPLACE FUNCTION relay.mark_log() RETURNS pg_lsn LANGUAGE plpgsql AS $$
DECLARE
    note uuid;
BEGIN
    INSERT INTO relay.log_notes DEFAULT VALUES RETURNING id INTO note;
    DELETE FROM relay.log_notes WHERE id = note;
    RETURN pg_current_wal_insert_lsn();
END $$;

-- The caller has stopped the table's writers, so each of their transactions is wholly before `since` or after it.
CREATE OR REPLACE FUNCTION relay.begin_log_capture(c relay.captures) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    part record;
BEGIN
    FOR part IN SELECT oid::regclass AS name, relreplident FROM pg_class WHERE oid = ANY (c.parts) AND relreplident <> 'f' LOOP
        EXECUTE format('ALTER TABLE %s REPLICA IDENTITY FULL', part.name);
        UPDATE relay.stream SET made_full = made_full || part.name WHERE part.relreplident = 'd';
    END LOOP;
    IF NOT relay.is_published(c.source) THEN
        EXECUTE format('ALTER PUBLICATION outbox_relay ADD TABLE %s', c.source);
    END IF;
    UPDATE relay.stream SET era = era + 1;
    UPDATE relay.captures SET era = (SELECT era FROM relay.stream), layout = relay.layout(c.source), since = relay.mark_log(),
        attnums = (
            SELECT array_agg(a.attnum ORDER BY n.place)
            FROM unnest(ARRAY(SELECT name FROM relay.primary_key(c.source)) || c.columns) WITH ORDINALITY n (name, place)
            JOIN pg_attribute a ON a.attrelid = c.source AND a.attname = n.name)
    WHERE number = c.number;
    UPDATE relay.captures begun SET types = relay.column_types(begun) WHERE number = c.number;
END $$;

CREATE OR REPLACE FUNCTION relay.end_log_capture(c relay.captures) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    part regclass;
BEGIN
    UPDATE relay.stream SET era = era + 1;
    PERFORM relay.mark_log();
    IF relay.is_from_log(c.source, NULL) THEN
        RETURN;
    ELSIF relay.is_published(c.source) THEN
        EXECUTE format('ALTER PUBLICATION outbox_relay DROP TABLE %s', c.source);
    END IF;
    FOR part IN SELECT unnest(made_full) FROM relay.stream INTERSECT SELECT unnest(c.parts) LOOP
        IF EXISTS (SELECT FROM relay.primary_key(part)) THEN
            EXECUTE format('ALTER TABLE %s REPLICA IDENTITY DEFAULT', part);
        END IF;
        UPDATE relay.stream SET made_full = array_remove(made_full, part);
    END LOOP;
END $$;
