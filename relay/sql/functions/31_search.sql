-- How a relay finds work that its scans do not: new queues, and scheduled messages that have come due.

-- Queues that have rows or are in doubt, and are neither pull queues nor known. No locks. Plan: one probe of the primary
-- key in each gap between known names, so the deleted rows of known queues are never walked over.
CREATE OR REPLACE FUNCTION relay.discover(known text[], most integer) RETURNS SETOF text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    skipped text[] := known || ARRAY(SELECT name::text FROM relay.queues) || '{""}'::text[];
    names text[] := ARRAY(
        WITH RECURSIVE gaps (name, next, is_new) AS (
            SELECT name COLLATE "C", lead(name COLLATE "C") OVER (ORDER BY name COLLATE "C"), false FROM unnest(skipped) name
            UNION ALL
            SELECT CASE WHEN g.next IS NULL
                THEN (SELECT queue FROM relay.outbox WHERE queue > g.name ORDER BY queue, stage, seq LIMIT 1)
                ELSE (SELECT queue FROM relay.outbox WHERE queue > g.name AND queue < g.next
                      ORDER BY queue, stage, seq LIMIT 1)
            END, g.next, true
            FROM gaps g WHERE g.name IS NOT NULL)
        SELECT name FROM gaps WHERE is_new AND name IS NOT NULL AND relay.is_readable(name) LIMIT most);
    in_doubt text[] := ARRAY(SELECT unnest(queues) FROM relay.in_doubt);
BEGIN
    IF in_doubt <> '{}' THEN  -- kept apart, since setting up these hash tables costs more than all the rest
        names := ARRAY(SELECT unnest(names || in_doubt) EXCEPT SELECT unnest(skipped) LIMIT most);
    END IF;
    RETURN QUERY SELECT unnest(names);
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
