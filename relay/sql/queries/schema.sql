-- name: backend_pid
SELECT pg_backend_pid()

-- name: isolation
SELECT current_setting('default_transaction_isolation')

-- name: limit_lock_waits
SELECT set_config('lock_timeout', %(patience)s, true) WHERE current_setting('lock_timeout') = '0'

-- name: lock_migrations
SELECT pg_advisory_xact_lock(hashtext('relay.migrate'), 0)

-- name: has_schema
-- Reads the catalog with a fresh snapshot: a cached lookup could miss what a concurrent migration just made.
SELECT EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = 'relay' AND tablename = 'migrations')

-- name: schema_locker
SELECT min(l.pid) FROM pg_catalog.pg_locks l
JOIN pg_catalog.pg_class c ON c.oid = l.relation JOIN pg_catalog.pg_namespace n ON n.oid = c.relnamespace
WHERE n.nspname = 'relay' AND c.relname = 'migrations' AND l.mode = 'AccessExclusiveLock'
  AND l.database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database())

-- name: schema_version
-- Through jsonb, because version 1 has no such column.
SELECT version, coalesce((to_jsonb(m) ->> 'oldest_served')::integer, version)
FROM relay.migrations m ORDER BY version DESC LIMIT 1

-- name: create_schema
-- An administrator may have made the schema for an owner who has no right to create one.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = 'relay') THEN
        CREATE SCHEMA relay;
    END IF;
END $$;
CREATE TABLE relay.migrations (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());

-- name: begin_upgrade
DO $$
DECLARE
    owner name := (SELECT pg_get_userbyid(relowner) FROM pg_catalog.pg_class WHERE oid = 'relay.outbox'::regclass);
    -- Whoever waits behind the upgrade is not looked at for a deadlock before deadlock_timeout. By then the upgrade has
    -- all of its locks or none, so no sender is ever the victim.
    patience interval := least('700 ms', 0.7 * current_setting('deadlock_timeout')::interval);
    give_up_at timestamptz := clock_timestamp() + '1 minute';
    timeout_before text := current_setting('lock_timeout');
    deadline timestamptz;
    statement text;
BEGIN
    -- The functions run as their owner, so what is added must have the same one, whoever migrates.
    PERFORM set_config('relay.role_before', current_setting('role'), false), set_config('role', owner, false),
            set_config('relay.older_functions',
                       ARRAY(SELECT oid FROM pg_catalog.pg_proc WHERE pronamespace = 'relay'::regnamespace)::text, false);
    LOOP
        BEGIN
            -- This lock stops no sender, and the wait is long enough to make autovacuum step aside.
            PERFORM set_config('lock_timeout', '10s', true);
            LOCK TABLE relay.outbox IN SHARE UPDATE EXCLUSIVE MODE;
            deadline := clock_timestamp() + patience;
            -- In the order that readers take them. LOCK on a view would lock its tables too; this ALTER changes nothing.
            FOR statement IN
                SELECT CASE c.relkind WHEN 'v' THEN format('ALTER VIEW relay.%I ALTER id DROP DEFAULT', name)
                                      ELSE format('LOCK TABLE relay.%I', name) END
                FROM unnest('{messages,waiting,receipted,undelivered,archived,outbox,seen,relays,leases,migrations}'::name[])
                     WITH ORDINALITY listed (name, place)
                JOIN pg_catalog.pg_class c ON c.relname = name AND c.relnamespace = 'relay'::regnamespace
                ORDER BY place
            LOOP
                PERFORM set_config(
                    'lock_timeout', greatest(1, 1000 * extract(epoch FROM deadline - clock_timestamp()))::integer::text, true);
                EXECUTE statement;
            END LOOP;
            EXIT;
        EXCEPTION WHEN lock_not_available OR deadlock_detected THEN
            IF clock_timestamp() > give_up_at THEN
                RAISE EXCEPTION 'relay: for a minute, open transactions have kept the upgrade from its locks (pid %)', (
                    SELECT string_agg(DISTINCT coalesce(l.pid::text, 'none: a prepared transaction'), ', ')
                    FROM pg_catalog.pg_locks l JOIN pg_catalog.pg_class c ON c.oid = l.relation
                    WHERE c.relnamespace = 'relay'::regnamespace AND l.granted AND l.pid IS DISTINCT FROM pg_backend_pid()
                      AND l.database = (SELECT oid FROM pg_catalog.pg_database WHERE datname = current_database()))
                USING ERRCODE = 'lock_not_available', HINT = 'Nothing was changed. Run it again once they have ended.';
            END IF;
            PERFORM pg_sleep(1 + random());
        END;
    END LOOP;
    -- Senders are waiting from here on, so any further lock is given up on quickly.
    PERFORM set_config('relay.timeout_before', timeout_before, false), set_config('lock_timeout', '100ms', true);
END $$;

-- name: end_upgrade
DO $$ BEGIN
    PERFORM set_config('role', current_setting('relay.role_before'), false), set_config('relay.older_functions', '', false),
            set_config('lock_timeout', current_setting('relay.timeout_before'), true);
END $$;
