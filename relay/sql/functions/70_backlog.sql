-- Counting messages. Nothing here locks a row, and the work is bounded however large the outbox is.

-- The states of up to about `look` messages of one queue and stage, with their counts and the age of the oldest.
-- Behind a drain the first rows are all under receipts, so it also looks past `last_receipted`, and at failed messages.
CREATE OR REPLACE FUNCTION relay.look_at(
    name text, in_stage relay.stage, look integer, last_receipted bigint,
    OUT state text, OUT count bigint, OUT oldest timestamptz
) RETURNS SETOF record LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    edge bigint := coalesce((SELECT seq FROM relay.outbox WHERE queue = name AND stage = in_stage AND in_stage <> 'scheduled'
                             ORDER BY seq OFFSET look - 1 LIMIT 1), 9223372036854775807);
BEGIN
    RETURN QUERY SELECT state, count(*), min(greatest(created_at, deliver_at)) FROM (
        (SELECT state, created_at, deliver_at FROM relay.waiting
         WHERE in_stage = 'scheduled' AND queue = name AND stage = 'scheduled' AND due_at IS NOT NULL
         ORDER BY due_at, seq LIMIT look)
        UNION ALL
        (SELECT state, created_at, deliver_at FROM relay.waiting
         WHERE in_stage <> 'scheduled' AND queue = name AND stage = in_stage AND seq <= edge)
        UNION ALL
        (SELECT state, created_at, deliver_at FROM relay.waiting
         WHERE last_receipted > edge AND queue = name AND stage = 'push' AND due_at IS NOT NULL
           AND seq - edge BETWEEN 1 AND last_receipted - edge
         ORDER BY due_at, seq LIMIT look)
        UNION ALL
        (SELECT state, created_at, deliver_at FROM relay.waiting
         WHERE last_receipted IS NOT NULL AND queue = name AND stage = 'push' AND seq > greatest(edge, last_receipted)
         ORDER BY seq LIMIT look)
    ) looked GROUP BY state;
END $$;

-- Undelivered messages by queue and state. About `look` have their state worked out, and twenty times as many are
-- counted; past that the counts come from a sample of the table's pages, and are marked approximate.
CREATE OR REPLACE FUNCTION relay.backlog(
    look integer DEFAULT 10000,
    OUT queue text, OUT state text, OUT count bigint, OUT oldest_due_age float8, OUT approximate boolean
) RETURNS SETOF record LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    pages float8 := pg_relation_size('relay.outbox') / current_setting('block_size')::integer;
    sampled float8 := least(1, look / 20 / greatest(pages, 1));
    part record;
    is_estimated boolean;
    stored bigint;
BEGIN
    FOR part IN
        WITH RECURSIVE parts AS (
            (SELECT queue, stage FROM relay.outbox ORDER BY queue, stage, seq LIMIT 1)
            UNION ALL
            SELECT next.* FROM parts p, LATERAL (
                SELECT * FROM (
                    (SELECT queue, stage FROM relay.outbox WHERE queue = p.queue AND stage > p.stage
                     ORDER BY queue, stage, seq LIMIT 1)
                    UNION ALL
                    (SELECT queue, stage FROM relay.outbox WHERE queue > p.queue ORDER BY queue, stage, seq LIMIT 1)
                ) either LIMIT 1) next
        ), figures AS (
            -- A union and not a join, which the planner could make quadratic in the number of queues.
            SELECT queue, stage, 0 AS estimate, 0 AS receipted, NULL::bigint AS last_receipted FROM parts
            UNION ALL
            SELECT queue, stage, 1 / sampled, 0, NULL FROM relay.outbox TABLESAMPLE SYSTEM (100 * sampled) REPEATABLE (1)
            UNION ALL
            SELECT queue, 'push', 0, count, last_seq FROM relay.receipts
        )
        SELECT queue, stage, sum(estimate) AS estimate, sum(receipted) AS receipted, max(last_receipted) AS last_receipted,
               greatest(100, look / count(*) OVER ())::integer AS look
        FROM figures GROUP BY queue, stage
    LOOP
        is_estimated := part.estimate - part.receipted > 20 * part.look;
        stored := CASE WHEN is_estimated THEN part.estimate ELSE (
            SELECT count(*) FROM (SELECT FROM relay.outbox WHERE queue = part.queue AND stage = part.stage
                                  ORDER BY seq LIMIT 100 * part.look + part.receipted) counted) END;
        -- Those not looked at are counted with the commonest state.
        RETURN QUERY
        SELECT relay.legible(part.queue), l.state,
               (l.count + CASE WHEN stored > part.look AND row_number() OVER (ORDER BY l.state = 'scheduled' DESC, l.count DESC) = 1
                               THEN greatest(stored - part.receipted - sum(l.count) OVER (), 0) ELSE 0 END)::bigint,
               CASE WHEN l.state NOT IN ('scheduled', 'dead') THEN date_part('epoch', statement_timestamp() - l.oldest) END,
               is_estimated OR stored - part.receipted > part.look AND part.stage IN ('push', 'pull')
        FROM relay.look_at(part.queue, part.stage, part.look, part.last_receipted) l;
    END LOOP;
END $$;

-- A row for each queue that is in use: its counts, its rate over ten seconds, and whether a relay routes it.
CREATE OR REPLACE FUNCTION relay.queue_figures(
    OUT queue text, OUT kind text, OUT paused boolean, OUT routed boolean, OUT counts jsonb, OUT approximate boolean,
    OUT oldest_due_seconds numeric, OUT oldest_ready_seconds float8, OUT delivered_per_second numeric,
    OUT delivery text, OUT delivery_reason text
) RETURNS SETOF record LANGUAGE plpgsql STABLE AS $$
#variable_conflict use_column
DECLARE
    since timestamptz := statement_timestamp() - interval '10 seconds';
    routes text[] := ARRAY(SELECT DISTINCT unnest(r.routes) FROM relay.relays r WHERE r.expires_at > statement_timestamp());
BEGIN
    RETURN QUERY
    WITH figures (queue, state, count, age, approximate, delivered) AS (
        SELECT queue COLLATE "C", state, sum(count), max(oldest_due_age), bool_or(approximate), 0
        FROM relay.backlog(100000) GROUP BY queue, state
        UNION ALL SELECT queue, NULL, NULL, NULL, false, count FROM relay.history WHERE delivered_at > since
        UNION ALL SELECT queue, NULL, NULL, NULL, false, count FROM relay.receipts WHERE delivered_at > since AND NOT is_in_history
        UNION ALL SELECT name, NULL, NULL, NULL, false, 0 FROM relay.queues
        UNION ALL SELECT queue, NULL, NULL, NULL, false, 0 FROM relay.lanes
                  WHERE relay = ANY (ARRAY(SELECT id FROM relay.relays WHERE expires_at > statement_timestamp()))
    )
    SELECT queue COLLATE "default", CASE WHEN queue IN (SELECT name FROM relay.queues) THEN 'pull' ELSE 'kafka' END,
           relay.is_paused(queue), EXISTS (SELECT FROM unnest(routes) route WHERE relay.matches(queue, route)),
           '{"scheduled": 0, "ready": 0, "leased": 0, "retrying": 0, "blocked": 0, "dead": 0}'
               || coalesce(jsonb_object_agg(state, count) FILTER (WHERE state IS NOT NULL), '{}'),
           bool_or(approximate), round(max(age)::numeric, 3), max(age) FILTER (WHERE state = 'ready'),
           round(sum(delivered) / 10.0, 1),
           (SELECT d.delivery FROM relay.destinations d WHERE d.queue = figures.queue),
           (SELECT d.reason FROM relay.destinations d WHERE d.queue = figures.queue)
    FROM figures GROUP BY queue;
END $$;

-- For `relay check`: the queues that a relay has open, or has delivered from in the last hour. Plan: history_time.
CREATE OR REPLACE FUNCTION relay.recent_queues() RETURNS SETOF text LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT queue FROM relay.lanes UNION SELECT queue FROM relay.history WHERE delivered_at > now() - interval '1 hour'
    EXCEPT SELECT name FROM relay.queues;
END $$;
