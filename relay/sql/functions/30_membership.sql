-- How relays know of each other and share the work. Order never depends on any of it. Each function is one statement,
-- so a frozen relay holds no lock, and the tables are unlogged, so no commit waits for the disk.

-- 60 lanes divide evenly among 1 to 6, 10 or 12 relays.
CREATE OR REPLACE FUNCTION relay.in_lanes(key text, seq bigint, lanes bigint) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN lanes = (1::bigint << 60) - 1 OR (lanes >> (coalesce(hashtext(key) & 2147483647, seq) % 60)::integer) & 1 = 1;

CREATE OR REPLACE FUNCTION relay.is_member(me uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM relay.relays WHERE id = me AND server_started_at = pg_postmaster_start_time());
END $$;

-- Begins each write of a relay. False if it is no longer a member; otherwise it stays one until the write commits, so
-- whoever takes its lanes sees that write. Most such commits need not wait for the disk: losing one repeats a message.
CREATE OR REPLACE FUNCTION relay.begin_as_member(me uuid, is_durable boolean DEFAULT false) RETURNS boolean
LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', CASE
        WHEN is_durable THEN replace(current_setting('synchronous_commit'), 'off', 'local') ELSE 'off' END, true)
    FROM relay.relays WHERE id = me AND server_started_at = pg_postmaster_start_time() FOR KEY SHARE;
    RETURN FOUND;
END $$;

CREATE OR REPLACE FUNCTION relay.add_member(me uuid, name text, routes text[], lease interval) RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO relay.relays (id, expires_at, reaches_kafka, name, routes)
    VALUES (me, clock_timestamp() + lease, true, name, routes) ON CONFLICT DO NOTHING;
END $$;

-- Renews a relay's lease, removes the members whose leases have run out, and returns all that remain.
-- The caller is not among them if another has removed it, or the server has started anew. There are none if the schema
-- no longer serves the caller's `version`. Skips locked rows.
CREATE OR REPLACE FUNCTION relay.renew_member(
    me uuid, version integer, lease interval, reaches_kafka boolean, is_able boolean, troubles jsonb
) RETURNS SETOF relay.relays LANGUAGE plpgsql AS $$
#variable_conflict use_variable
BEGIN
    IF (SELECT coalesce(m.oldest_served, m.version) FROM relay.migrations m ORDER BY m.version DESC LIMIT 1) > version THEN
        RETURN;
    END IF;
    UPDATE relay.relays r
    SET renewed_at = clock_timestamp(), expires_at = clock_timestamp() + lease, reaches_kafka = reaches_kafka,
        is_able = is_able, troubles = troubles
    WHERE r.id = me;
    DELETE FROM relay.relays WHERE id IN (
        SELECT r.id FROM relay.relays r
        WHERE r.expires_at < statement_timestamp() OR r.server_started_at <> pg_postmaster_start_time()
        FOR UPDATE SKIP LOCKED);
    RETURN QUERY SELECT * FROM relay.relays r WHERE r.server_started_at = pg_postmaster_start_time() ORDER BY r.id;
END $$;

CREATE OR REPLACE FUNCTION relay.leave(me uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM relay.relays WHERE id = me;
    UPDATE relay.transactional_ids t SET relay = NULL
    WHERE t.relay = me AND NOT EXISTS (SELECT FROM relay.pending_receipts p WHERE p.transactional_id = t.id);
END $$;

-- For each queue, takes those of the `wanted` lanes that no other relay holds, and gives up the rest of its own unless
-- they are still `busy`. Returns the wanted lanes that it now holds. An advisory lock puts the callers in a row.
-- Plan: the primary key, once for each queue.
CREATE OR REPLACE FUNCTION relay.claim_lanes(me uuid, queues text[], wanted bigint[], busy bigint[])
RETURNS TABLE (queue text, granted bigint) LANGUAGE plpgsql AS $$
#variable_conflict use_column
BEGIN
    IF NOT relay.begin_as_member(me) THEN
        RETURN;
    END IF;
    PERFORM pg_advisory_xact_lock(hashtext('relay.lanes'), 0);
    RETURN QUERY
    WITH claims AS MATERIALIZED (
        SELECT c.queue, c.wanted & ~coalesce(held.by_others, 0) AS free, c.busy & coalesce(held.by_me, 0) AS still_busy
        FROM unnest(queues, claim_lanes.wanted, claim_lanes.busy) c (queue, wanted, busy), LATERAL (
            SELECT bit_or(l.lanes) FILTER (WHERE l.relay <> me) AS by_others,
                   bit_or(l.lanes) FILTER (WHERE l.relay = me) AS by_me
            FROM relay.lanes l WHERE l.queue = c.queue) held
    ), taken AS (
        INSERT INTO relay.lanes SELECT queue, me, free | still_busy FROM claims WHERE free | still_busy <> 0
        ON CONFLICT (queue, relay) DO UPDATE SET lanes = excluded.lanes WHERE lanes.lanes <> excluded.lanes
    ), left_alone AS (
        DELETE FROM relay.lanes l
        WHERE l.relay = me AND l.queue = ANY (ARRAY(SELECT queue FROM claims WHERE free | still_busy = 0))
    )
    SELECT queue, free FROM claims;
END $$;

-- In the order of the queues, so that two relays cannot deadlock.
CREATE OR REPLACE FUNCTION relay.note_destinations(destinations jsonb) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    INSERT INTO relay.destinations AS d
    SELECT * FROM jsonb_populate_recordset(NULL::relay.destinations, destinations) ORDER BY queue
    ON CONFLICT (queue) DO UPDATE
    SET topic = excluded.topic, delivery = excluded.delivery, reason = excluded.reason, is_compacted = excluded.is_compacted
    WHERE d IS DISTINCT FROM excluded;
END $$;

-- The next queues, by name, that have gone to Kafka. Plan: one probe of history's primary key for each.
CREATE OR REPLACE FUNCTION relay.used_queues(after text, most integer) RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE in_history (name) AS (
        SELECT after COLLATE "C"
        UNION ALL
        SELECT (SELECT queue FROM relay.history WHERE queue > name ORDER BY queue, first_seq LIMIT 1)
        FROM in_history WHERE name IS NOT NULL
    ), used (name) AS (
        (SELECT name FROM in_history WHERE name > after AND name NOT IN (SELECT name FROM relay.queues) LIMIT most)
        UNION
        (SELECT queue FROM relay.destinations WHERE queue > after ORDER BY queue LIMIT most)
    )
    SELECT used.name COLLATE "default" FROM used WHERE relay.is_readable(used.name) ORDER BY used.name LIMIT most;
END $$;
