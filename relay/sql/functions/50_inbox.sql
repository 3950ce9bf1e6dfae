-- For consumers: dropping duplicates and stale events inside the caller's transaction. A second caller with the
-- same id or key waits for the first to end, so a rollback leaves no trace and a commit is seen.

CREATE OR REPLACE FUNCTION relay.check_identity(scope text, name text, value text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF scope IS NULL OR value IS NULL THEN
        PERFORM relay.refuse(format('the %s is null', CASE WHEN scope IS NULL THEN 'scope' ELSE name END));
    END IF;
    PERFORM relay.refuse(format('the scope and the %s are %s bytes together, over the limit of 2000',
                                name, octet_length(scope || value)));
END $$;

-- Remembered for `keep`: by default four times Kafka's default retention of a week.
CREATE OR REPLACE FUNCTION relay.first_seen(scope text, id text, keep interval DEFAULT '30 days') RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF (octet_length(scope || id) <= 2000) IS NOT TRUE THEN
        PERFORM relay.check_identity(scope, 'id', id);
    END IF;
    -- There may be no daemon to do it. Under a stricter isolation level it could abort the caller.
    IF random() < 0.0005 AND current_setting('transaction_isolation') = 'read committed' THEN
        PERFORM relay.prune();
    END IF;
    INSERT INTO relay.seen VALUES (clock_timestamp() + relay.positive('keep', keep), scope, id) ON CONFLICT DO NOTHING;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION relay.first_seen(scope text, id uuid, keep interval DEFAULT '30 days') RETURNS boolean
LANGUAGE sql RETURN relay.first_seen(scope, id::text, keep);

CREATE OR REPLACE FUNCTION relay.first_seen(scope text, id bigint, keep interval DEFAULT '30 days') RETURNS boolean
LANGUAGE sql RETURN relay.first_seen(scope, id::text, keep);

-- Versions are never pruned: forgetting a deleted key would let an old event bring it back.
CREATE OR REPLACE FUNCTION relay.is_newer(scope text, key text, version numeric) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    IF (octet_length(scope || key) <= 2000) IS NOT TRUE THEN
        PERFORM relay.check_identity(scope, 'key', key);
    ELSIF version IS NULL OR version = 'NaN' THEN
        PERFORM relay.refuse(format('the version is %s', coalesce(version::text, 'null')));
    END IF;
    INSERT INTO relay.versions AS v VALUES (scope, key, version)
    ON CONFLICT ON CONSTRAINT versions_pkey DO UPDATE SET version = excluded.version WHERE v.version < excluded.version;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION relay.is_newer(scope text, key text, version timestamptz) RETURNS boolean
LANGUAGE sql RETURN relay.is_newer(scope, key, extract(epoch FROM version));

-- A header's text, a literal or a driver's string: a number or a timestamp.
CREATE OR REPLACE FUNCTION relay.is_newer(scope text, key text, version text) RETURNS boolean LANGUAGE sql
RETURN CASE WHEN version ~ '^\s*[-+]?[0-9.]+([eE][-+]?[0-9]+)?\s*$'
    THEN relay.is_newer(scope, key, version::numeric) ELSE relay.is_newer(scope, key, version::timestamptz) END;

-- For a batch of [scope, id, key, version, former key], in order: a 1 for each that is neither a duplicate nor stale,
-- else a 0. A key starts from the version that release 0.1.0 kept under its former key.
CREATE OR REPLACE FUNCTION relay.claim(events jsonb, keep interval) RETURNS text LANGUAGE plpgsql AS $$
DECLARE
    event jsonb;
    fresh boolean;
    answers text := '';
BEGIN
    FOR event IN SELECT jsonb_array_elements(events) LOOP
        fresh := relay.first_seen(event ->> 0, event ->> 1, keep);
        IF fresh AND event ->> 3 IS NOT NULL THEN
            IF event ->> 4 IS NOT NULL THEN
                INSERT INTO relay.versions SELECT scope, event ->> 2, version FROM relay.versions
                WHERE scope = event ->> 0 AND key = event ->> 4 ON CONFLICT DO NOTHING;
            END IF;
            fresh := relay.is_newer(event ->> 0, event ->> 2, event ->> 3);
        END IF;
        answers := answers || fresh::integer::text;
    END LOOP;
    RETURN answers;
END $$;
