-- name: backend_pid
SELECT pg_backend_pid()

-- name: isolation
SELECT current_setting('default_transaction_isolation')

-- name: lock_migrations
SELECT pg_advisory_xact_lock(hashtext('relay.migrate'), 0)

-- name: has_schema
-- Reads the catalog with a fresh snapshot: a cached lookup could miss what a concurrent migration just made.
SELECT EXISTS (SELECT FROM pg_catalog.pg_tables WHERE schemaname = 'relay' AND tablename = 'migrations')

-- name: schema_version
SELECT coalesce(max(version), 0) FROM relay.migrations

-- name: create_schema
-- An administrator may have made the schema for an owner who has no right to create one.
DO $$ BEGIN
    IF NOT EXISTS (SELECT FROM pg_catalog.pg_namespace WHERE nspname = 'relay') THEN
        CREATE SCHEMA relay;
    END IF;
END $$;
CREATE TABLE relay.migrations (version integer PRIMARY KEY, applied_at timestamptz NOT NULL DEFAULT now());
