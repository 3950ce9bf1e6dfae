-- What an operator sees. Nothing here locks a row, and the work is bounded however large the outbox is.

-- Counts by queue and state. About `look` messages have their state worked out, and twenty times as many are
-- counted; past that the counts come from a sample of the table's pages, and are marked approximate.
CREATE OR REPLACE FUNCTION relay.backlog(
    look integer DEFAULT 10000,
    OUT queue text, OUT state text, OUT count bigint, OUT oldest_due_age float8, OUT approximate boolean
) RETURNS SETOF record LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off AS $$
#variable_conflict use_column
DECLARE
    pages float8 := pg_relation_size('relay.outbox') / current_setting('block_size')::integer;
    sampled float8 := least(1, look / 20 / greatest(pages, 1));
    part record;
    total bigint;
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
        ), sample AS MATERIALIZED (
            SELECT queue, stage, count(*) / sampled AS estimate
            FROM relay.outbox TABLESAMPLE SYSTEM (100 * sampled) REPEATABLE (1) GROUP BY queue, stage
        )
        SELECT queue, stage, coalesce(estimate, 0) AS estimate, greatest(100, look / count(*) OVER ()) AS look
        FROM parts LEFT JOIN sample USING (queue, stage)
    LOOP
        total := CASE WHEN part.estimate > 20 * part.look THEN part.estimate ELSE (
            SELECT count(*) FROM (SELECT FROM relay.outbox WHERE queue = part.queue AND stage = part.stage
                                  ORDER BY seq LIMIT 100 * part.look) counted) END;
        RETURN QUERY
        WITH looked AS (
            (SELECT state, created_at, deliver_at FROM relay.waiting
             WHERE queue = part.queue AND stage = part.stage AND part.stage <> 'scheduled' ORDER BY seq LIMIT part.look)
            UNION ALL
            (SELECT state, created_at, deliver_at FROM relay.waiting
             WHERE queue = part.queue AND stage = 'scheduled' AND part.stage = 'scheduled' AND due_at IS NOT NULL
             ORDER BY due_at, seq LIMIT part.look)
        ), states AS (
            SELECT state, count(*) AS seen, min(greatest(created_at, deliver_at)) AS oldest FROM looked GROUP BY state
        )
        -- Those not looked at are counted with the commonest state.
        SELECT part.queue::text, state,
               (seen + CASE WHEN row_number() OVER (ORDER BY state = 'scheduled' DESC, seen DESC) = 1
                            THEN greatest(total - sum(seen) OVER (), 0) ELSE 0 END)::bigint,
               CASE WHEN state NOT IN ('scheduled', 'dead') THEN date_part('epoch', statement_timestamp() - oldest) END,
               part.estimate > 20 * part.look OR total > part.look AND part.stage IN ('push', 'pull')
        FROM states;
    END LOOP;
END $$;

-- The messages that hold others back: of each queue, the five oldest that have failed.
CREATE OR REPLACE FUNCTION relay.stuck(queue text) RETURNS jsonb LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    RETURN (
        WITH failed AS MATERIALIZED (
            SELECT * FROM (
                (SELECT o.id, o.key, o.stage, o.seq, o.attempts, o.last_error, o.fault, o.due_at, o.lease_token
                 FROM relay.outbox o WHERE o.queue = stuck.queue AND o.stage = 'push' AND o.due_at IS NOT NULL
                 ORDER BY o.due_at, o.seq LIMIT 20000)
                UNION ALL
                (SELECT o.id, o.key, o.stage, o.seq, o.attempts, o.last_error, o.fault, o.due_at, o.lease_token
                 FROM relay.outbox o WHERE o.queue = stuck.queue AND o.stage = 'pull' AND o.due_at IS NOT NULL
                 ORDER BY o.due_at DESC, o.seq DESC LIMIT 20000)
            ) due WHERE attempts > (lease_token IS NOT NULL)::integer
        ), outage AS (
            SELECT * FROM failed WHERE fault <> 'message' ORDER BY fault DESC, due_at DESC LIMIT 1
        ), heads AS (
            SELECT *, count(*) OVER () AS among FROM failed WHERE coalesce(fault, 'message') = 'message'
            ORDER BY seq LIMIT 5
        ), followers AS MATERIALIZED (
            SELECT key, count(*) - 1 AS behind FROM (
                SELECT o.key FROM relay.outbox o
                WHERE o.queue = stuck.queue AND o.stage = (SELECT min(stage) FROM heads)
                  AND o.seq >= (SELECT min(seq) FROM heads)
                ORDER BY o.seq LIMIT 500000) later
            WHERE key IN (SELECT key FROM heads) GROUP BY key
        )
        SELECT coalesce(jsonb_agg(problem), '[]') FROM (
            SELECT jsonb_build_object('kind', fault || '_unavailable', 'queue', stuck.queue, 'error', last_error) FROM outage
            UNION ALL
            SELECT jsonb_build_object('kind', 'stuck_message', 'queue', stuck.queue, 'id', id, 'key', key,
                'attempts', attempts, 'error', last_error, 'behind', coalesce(behind, 0), 'failing_in_queue', among)
            FROM heads LEFT JOIN followers USING (key)
        ) found (problem));
END $$;

CREATE OR REPLACE FUNCTION relay.status(old_transaction interval DEFAULT '5 minutes') RETURNS jsonb
LANGUAGE plpgsql STABLE SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    RETURN (
        WITH live AS MATERIALIZED (
            SELECT * FROM relay.relays WHERE expires_at > statement_timestamp()
        ), counts AS (
            SELECT queue, jsonb_object_agg(state, count) AS counts, max(age) AS age, bool_or(approximate) AS approximate
            FROM (SELECT queue, state, sum(count) AS count, max(oldest_due_age) AS age, bool_or(approximate) AS approximate
                  FROM relay.backlog(100000) GROUP BY queue, state) states
            GROUP BY queue
        ), rates AS (
            SELECT queue, round(sum(count) / 10.0, 1) AS rate FROM relay.history
            WHERE delivered_at > statement_timestamp() - interval '10 seconds' GROUP BY queue
        ), queues AS MATERIALIZED (
            SELECT queue, CASE WHEN q.name IS NULL THEN 'kafka' ELSE 'pull' END AS kind, relay.is_paused(queue) AS paused,
                   '{"scheduled": 0, "ready": 0, "leased": 0, "retrying": 0, "blocked": 0, "dead": 0}'
                       || coalesce(counts, '{}') AS counts,
                   coalesce(approximate, false) AS approximate, round(age::numeric, 3) AS oldest_due_seconds,
                   coalesce(rate, 0) AS delivered_per_second
            FROM (SELECT queue COLLATE "C" FROM counts UNION SELECT queue FROM rates UNION SELECT name FROM relay.queues
                  UNION SELECT queue FROM relay.leases WHERE relay IN (SELECT id FROM live)) names
            LEFT JOIN counts USING (queue) LEFT JOIN rates USING (queue) LEFT JOIN relay.queues q ON q.name = queue
        ), unserved AS (
            SELECT queue, (SELECT sum(value::bigint) FROM jsonb_each_text(counts - 'dead')) AS count FROM queues
            WHERE kind = 'kafka'
              AND NOT EXISTS (SELECT FROM live, unnest(routes) route WHERE relay.matches(queue, route))
        ), problems (problem) AS (
            SELECT jsonb_build_object('kind', 'no_relay', 'count', sum(count)) FROM unserved
            WHERE NOT EXISTS (SELECT FROM live) HAVING sum(count) > 0
            UNION ALL
            SELECT jsonb_build_object('kind', 'unrouted', 'queue', queue, 'count', count) FROM unserved
            WHERE count > 0 AND EXISTS (SELECT FROM live)
            UNION ALL
            SELECT jsonb_build_object('kind', 'relay_cut_off', 'relay', name) FROM live WHERE NOT reaches_kafka
            UNION ALL
            SELECT jsonb_array_elements(relay.stuck(queue)) FROM queues WHERE oldest_due_seconds IS NOT NULL
            UNION ALL
            SELECT jsonb_build_object('kind', 'dead', 'queue', queue, 'count', counts -> 'dead') FROM queues
            WHERE counts -> 'dead' <> '0'
            UNION ALL
            SELECT jsonb_build_object('kind', 'dropped_queue', 'queue', queue) FROM queues q WHERE kind = 'kafka' AND (
                SELECT true FROM relay.outbox o WHERE o.queue = q.queue AND o.stage = 'pull' ORDER BY seq LIMIT 1)
            UNION ALL
            SELECT jsonb_build_object('kind', 'paused', 'queue', pattern) FROM relay.pauses
            UNION ALL
            -- Without pg_read_all_stats another role's start time is hidden, but not how far back it reaches.
            SELECT jsonb_build_object('kind', 'old_transaction', 'pid', pid, 'application', application_name,
                                      'seconds', round(date_part('epoch', statement_timestamp() - xact_start)))
            FROM pg_stat_activity
            WHERE datname = current_database() AND pid <> pg_backend_pid() AND usesysid IS NOT NULL
              AND coalesce(backend_xmin, backend_xid) IS NOT NULL
              AND coalesce(statement_timestamp() - xact_start > old_transaction,
                           age(coalesce(backend_xmin, backend_xid)) > 1000000)
            UNION ALL
            SELECT jsonb_build_object('kind', 'old_prepared_transaction', 'gid', gid,
                                      'seconds', round(date_part('epoch', statement_timestamp() - prepared)))
            FROM pg_prepared_xacts WHERE database = current_database() AND statement_timestamp() - prepared > old_transaction
            UNION ALL
            SELECT jsonb_build_object('kind', 'capture_outdated', 'table', c.source::text) FROM relay.captures c
            WHERE EXISTS (SELECT FROM pg_class WHERE oid = c.source) AND (
                to_regproc(format('relay.capture_%s_row', c.number)) IS NULL
                OR c.tables <> (SELECT count(*) FROM relay.tables_of(c.source))
                OR EXISTS (SELECT FROM relay.tables_of(c.source) part WHERE 2 <> (
                    SELECT count(*) FROM pg_trigger
                    WHERE tgrelid = part AND tgname LIKE 'relay\_capture%' AND tgenabled <> 'D')))
        )
        SELECT jsonb_build_object(
            'queues', (SELECT coalesce(jsonb_agg(q ORDER BY queue), '[]') FROM queues q),
            'relays', (SELECT coalesce(jsonb_agg(jsonb_build_object(
                'name', name, 'routes', routes, 'reaches_kafka', reaches_kafka,
                'lanes', (SELECT coalesce(jsonb_object_agg(queue, bit_count(lanes::bit(64))), '{}')
                          FROM relay.leases WHERE relay = live.id)) ORDER BY name), '[]') FROM live),
            'problems', (SELECT coalesce(jsonb_agg(problem), '[]') FROM problems)));
END $$;
