-- How relays find queues and share them. Leases only divide the work: order never depends on them.

-- 60 lanes divide evenly among 1 to 6, 10 or 12 relays.
CREATE OR REPLACE FUNCTION relay.in_lanes(key text, seq bigint, lanes bigint) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN lanes = (1::bigint << 60) - 1 OR (lanes >> (coalesce(hashtext(key) & 2147483647, seq) % 60)::integer) & 1 = 1;

-- Queues that are not pull queues and not yet known. No locks. Plan: one probe of the primary key in each
-- gap between known names, so the deleted rows of known queues are never walked over.
CREATE OR REPLACE FUNCTION relay.discover(known text[], joining boolean, recent interval) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    WITH RECURSIVE skipped (name) AS (
        SELECT unnest(known) COLLATE "C" UNION SELECT name FROM relay.queues UNION SELECT ''
    ), gaps (name, next) AS (
        SELECT name, lead(name) OVER (ORDER BY name) FROM skipped
        UNION ALL
        SELECT CASE WHEN g.next IS NULL
            THEN (SELECT queue FROM relay.outbox WHERE queue > g.name ORDER BY queue, stage, seq LIMIT 1)
            ELSE (SELECT queue FROM relay.outbox WHERE queue > g.name AND queue < g.next
                  ORDER BY queue, stage, seq LIMIT 1)
        END, g.next
        FROM gaps g WHERE g.name IS NOT NULL
    )
    SELECT name FROM gaps WHERE name IS NOT NULL
    -- Another relay may be keeping a queue empty.
    UNION SELECT queue FROM relay.history WHERE delivered_at > now() - recent
    UNION SELECT queue FROM relay.leases WHERE joining
    EXCEPT SELECT name FROM skipped;
END $$;

CREATE OR REPLACE FUNCTION relay.is_member(me uuid) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM relay.relays WHERE id = me AND server_started_at = pg_postmaster_start_time());
END $$;

-- Renews a relay's membership and moves it toward its even share of each queue that it routes. It gives
-- up a lane only once it no longer reports it busy, and takes only free lanes, so a handover repeats nothing.
-- Returns the member's id, which is new if the old one was lost, and the lanes that it may use, by queue.
-- One advisory lock puts heartbeats in a row; each is a single statement, so a frozen relay never holds it.
CREATE OR REPLACE FUNCTION relay.heartbeat(
    INOUT me uuid, name text, routes text[], lease interval, reaches_kafka boolean, queues text[], busy bigint[],
    OUT usable jsonb, OUT unsettled boolean
) LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('relay.heartbeat'), 0), set_config('synchronous_commit', 'off', true);
    DELETE FROM relay.relays r
    WHERE r.id IS DISTINCT FROM me AND r.expires_at < clock_timestamp() OR r.server_started_at <> pg_postmaster_start_time();
    UPDATE relay.relays r
    SET expires_at = clock_timestamp() + lease, reaches_kafka = heartbeat.reaches_kafka, routes = heartbeat.routes
    WHERE r.id = me;
    IF NOT FOUND THEN
        INSERT INTO relay.relays (expires_at, reaches_kafka, name, routes)
        VALUES (clock_timestamp() + lease, reaches_kafka, name, routes) RETURNING id INTO me;
    END IF;
    DELETE FROM relay.leases l WHERE l.relay = me AND l.queue NOT IN (SELECT unnest(queues));
    INSERT INTO relay.leases (queue, relay)
    SELECT q, me FROM unnest(queues) q WHERE q NOT IN (SELECT l.queue FROM relay.leases l WHERE l.relay = me);

    WITH members AS (
        -- A relay that cannot reach Kafka stands back while another can.
        SELECT l.*, r.reaches_kafka OR NOT bool_or(r.reaches_kafka) OVER (PARTITION BY l.queue) AS able,
               bit_or(l.lanes) OVER (PARTITION BY l.queue) & ~l.lanes AS others
        FROM relay.leases l JOIN relay.relays r ON r.id = l.relay
    ), places AS (
        SELECT *, row_number() OVER (PARTITION BY queue, able ORDER BY hashtext(relay || queue), relay) AS place,
               count(*) OVER (PARTITION BY queue, able) AS among
        FROM members
    ), shares AS (
        SELECT queue, lanes, others, busy[array_position(queues, queue)] AS in_use, CASE WHEN able
            THEN (1::bigint << (60 * place / among)::integer) - (1::bigint << (60 * (place - 1) / among)::integer)
            ELSE 0 END AS share
        FROM places WHERE relay = me
    ), moved AS (
        INSERT INTO relay.leases
        SELECT queue, me, share & ~others | (lanes & in_use) FROM shares
        WHERE lanes <> share & ~others | (lanes & in_use)
        ON CONFLICT (queue, relay) DO UPDATE SET lanes = excluded.lanes
    )
    SELECT coalesce(jsonb_object_agg(queue, share & ~others), '{}'),
           coalesce(bool_or(share & others <> 0 OR lanes & in_use & ~share <> 0), false)
    INTO usable, unsettled FROM shares;
END $$;

CREATE OR REPLACE FUNCTION relay.leave(me uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock(hashtext('relay.heartbeat'), 0), set_config('synchronous_commit', 'off', true);
    DELETE FROM relay.relays WHERE id = me;
END $$;

-- Promotes due messages of these queues, and returns the seconds until the next is due. Plan: outbox_due.
CREATE OR REPLACE FUNCTION relay.promote_all(queues text[]) RETURNS float8 LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    next record;
    soonest timestamptz;
    room integer := 2000;
BEGIN
    FOR next IN
        SELECT q, first.due_at FROM unnest(queues) q, LATERAL (
            SELECT due_at FROM relay.outbox WHERE queue = q AND stage = 'scheduled' AND due_at IS NOT NULL
            ORDER BY due_at, seq LIMIT 1) first
    LOOP
        IF next.due_at <= moment THEN
            room := room - relay.promote(next.q, room);
            IF room <= 0 THEN
                RETURN 0;
            END IF;
            -- What is due and still here is locked by someone, and is looked at again shortly.
            next.due_at := (
                SELECT greatest(due_at, CASE WHEN due_at <= moment THEN moment + '50 ms' END) FROM relay.outbox
                WHERE queue = next.q AND stage = 'scheduled' AND due_at IS NOT NULL ORDER BY due_at, seq LIMIT 1);
        END IF;
        soonest := least(soonest, next.due_at);
    END LOOP;
    RETURN date_part('epoch', soonest - moment);
END $$;
