-- What an operator sees: the queues, the relays, and whatever keeps due messages from moving. Nothing here locks a row.

-- The messages that hold others back: of each queue, the five oldest that have failed.
CREATE OR REPLACE FUNCTION relay.stuck(queue text) RETURNS jsonb LANGUAGE plpgsql STABLE
SET enable_seqscan = off SET enable_bitmapscan = off AS $$
BEGIN
    RETURN (
        WITH failed AS MATERIALIZED (
            SELECT * FROM (
                (SELECT o.id, o.key, o.key_bytes, o.stage, o.seq, o.attempts, o.last_error, o.fault, o.cause, o.due_at, o.lease_token
                 FROM relay.undelivered o WHERE o.queue = stuck.queue AND o.stage = 'push' AND o.due_at IS NOT NULL
                 ORDER BY o.due_at, o.seq LIMIT 20000)
                UNION ALL
                (SELECT o.id, o.key, o.key_bytes, o.stage, o.seq, o.attempts, o.last_error, o.fault, o.cause, o.due_at, o.lease_token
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
                SELECT o.key FROM relay.undelivered o
                WHERE o.queue = stuck.queue AND o.stage = (SELECT min(stage) FROM heads)
                  AND o.seq >= (SELECT min(seq) FROM heads)
                ORDER BY o.seq LIMIT 500000) later
            WHERE key IN (SELECT key FROM heads) GROUP BY key
        )
        SELECT coalesce(jsonb_agg(problem), '[]') FROM (
            SELECT jsonb_build_object('kind', fault || '_unavailable', 'queue', stuck.queue, 'cause', cause, 'error', last_error)
            FROM outage
            UNION ALL
            SELECT jsonb_build_object('kind', 'stuck_message', 'queue', stuck.queue, 'id', id, 'key', relay.shown_key(key, key_bytes),
                'attempts', attempts, 'error', last_error, 'behind', coalesce(behind, 0), 'failing_in_queue', among)
            FROM heads LEFT JOIN followers USING (key)
        ) found (problem));
END $$;

-- A scheduled message that is overdue because a transaction has its row locked. Plan: outbox_due.
CREATE OR REPLACE FUNCTION relay.locked_overdue(queue text) RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT jsonb_build_object('kind', 'row_locked', 'queue', locked_overdue.queue, 'id', first.id, 'pid', (
        SELECT min(pid) FROM pg_locks WHERE locktype = 'transactionid' AND transactionid = first.locker AND granted))
    FROM (SELECT o.id, o.xmax AS locker FROM relay.outbox o
          WHERE o.queue = locked_overdue.queue AND o.stage = 'scheduled' AND o.due_at < statement_timestamp() - interval '2 s'
          ORDER BY o.due_at, o.seq LIMIT 1) first
    -- age() turns the row's 32 bits into a whole transaction id. A lock that several share has no such id.
    WHERE CASE WHEN age(first.locker) BETWEEN 0 AND relay.next_xid() - 3
               THEN pg_xact_status((relay.next_xid() - age(first.locker))::text::xid8) = 'in progress' END;
END $$;

-- Whether a worker or an inbox has this pull queue, or something has called receive() on it lately.
CREATE OR REPLACE FUNCTION relay.is_served(queue text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM relay.live_receivers WHERE queue = ANY (queues))
        OR EXISTS (SELECT FROM relay.floors f WHERE f.queue = is_served.queue AND f.at > statement_timestamp() - interval '10 s');
END $$;

-- What is wrong with one queue, given its row of relay.queue_figures(). With no relay running, status says that instead.
CREATE OR REPLACE FUNCTION relay.queue_problems(q record, has_relay boolean) RETURNS jsonb LANGUAGE plpgsql STABLE AS $$
DECLARE
    problems jsonb := '[]';
    waiting bigint := (SELECT sum(value::bigint) FROM jsonb_each_text(q.counts - 'dead'));
BEGIN
    IF q.kind = 'kafka' AND has_relay AND NOT q.routed AND waiting > 0 THEN
        problems := problems || jsonb_build_object('kind', 'unrouted', 'queue', q.queue, 'count', waiting);
    END IF;
    IF q.oldest_due_seconds IS NOT NULL THEN
        problems := problems || relay.stuck(q.queue);
    END IF;
    IF q.oldest_due_seconds > 2 AND (q.routed OR q.kind = 'pull') THEN
        problems := problems || to_jsonb(ARRAY(SELECT relay.locked_overdue(q.queue)));
    END IF;
    IF q.kind = 'pull' AND q.counts -> 'leased' = '0' AND q.counts -> 'ready' <> '0' AND NOT (q.paused OR relay.is_served(q.queue)) THEN
        problems := problems || jsonb_build_object('kind', 'unserved', 'queue', q.queue, 'count', q.counts -> 'ready');
    END IF;
    IF q.counts -> 'dead' <> '0' THEN
        problems := problems || jsonb_build_object('kind', 'dead', 'queue', q.queue, 'count', q.counts -> 'dead');
    END IF;
    IF q.kind = 'kafka' AND EXISTS (SELECT FROM relay.outbox o WHERE o.queue = q.queue AND o.stage = 'pull') THEN
        problems := problems || jsonb_build_object('kind', 'dropped_queue', 'queue', q.queue);
    END IF;
    RETURN problems;
END $$;

-- What the relays report of themselves, and those that have gone quiet while their leases still hold.
CREATE OR REPLACE FUNCTION relay.relay_problems() RETURNS SETOF jsonb LANGUAGE sql STABLE
BEGIN ATOMIC
    SELECT problem FROM relay.relays r, LATERAL (
        SELECT trouble || jsonb_build_object('relay', r.name) FROM jsonb_array_elements(r.troubles) trouble
        UNION ALL
        SELECT jsonb_build_object('kind', 'relay_silent', 'relay', r.name,
                                  'seconds', round(date_part('epoch', statement_timestamp() - r.renewed_at)),
                                  'seconds_left', ceil(date_part('epoch', r.expires_at - statement_timestamp())))
        WHERE r.renewed_at < statement_timestamp() - interval '4 s'
    ) found (problem)
    WHERE r.expires_at > statement_timestamp();
END;

-- Sessions that hold, or wait for, a lock that stops writes to one of the schema's tables. It reads only the catalog.
CREATE OR REPLACE FUNCTION relay.table_locks() RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT jsonb_build_object('kind', 'table_locked', 'pid', l.pid, 'application', min(a.application_name),
                              'tables', jsonb_agg(DISTINCT 'relay.' || c.relname), 'granted', bool_and(l.granted))
    FROM pg_locks l JOIN pg_class c ON c.oid = l.relation LEFT JOIN pg_stat_activity a ON a.pid = l.pid
    WHERE l.database = (SELECT oid FROM pg_database WHERE datname = current_database())
      AND c.relnamespace = to_regnamespace('relay') AND c.relkind = 'r'
      AND l.mode IN ('ShareLock', 'ShareRowExclusiveLock', 'ExclusiveLock', 'AccessExclusiveLock')
      AND l.pid IS DISTINCT FROM pg_backend_pid() AND (l.pid IS NULL OR a.usesysid IS NOT NULL)  -- not autovacuum
    GROUP BY l.pid;
END $$;

CREATE OR REPLACE FUNCTION relay.old_transactions(old interval) RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    -- Without pg_read_all_stats another role's start time is hidden, but not how far back it reaches.
    SELECT jsonb_build_object('kind', 'old_transaction', 'pid', pid, 'application', application_name,
                              'seconds', round(date_part('epoch', statement_timestamp() - xact_start)))
    FROM pg_stat_activity
    WHERE datname = current_database() AND pid <> pg_backend_pid() AND usesysid IS NOT NULL
      AND coalesce(backend_xmin, backend_xid) IS NOT NULL
      AND coalesce(statement_timestamp() - xact_start > old, age(coalesce(backend_xmin, backend_xid)) > 1000000)
    UNION ALL
    SELECT jsonb_build_object('kind', 'old_prepared_transaction', 'gid', gid,
                              'seconds', round(date_part('epoch', statement_timestamp() - prepared)))
    FROM pg_prepared_xacts WHERE database = current_database() AND statement_timestamp() - prepared > old;
END $$;

-- The queues, and the problems that are found by reading the outbox. `is_explained` says that a problem is known which
-- could stop any queue. Otherwise a routed queue that has stood still for half a minute is one itself.
CREATE OR REPLACE FUNCTION relay.queue_status(is_explained boolean, OUT queues jsonb, OUT problems jsonb[])
LANGUAGE plpgsql STABLE AS $$
DECLARE
    newest_relay timestamptz := (SELECT max(joined_at) FROM relay.relays WHERE expires_at > statement_timestamp());
    q record;
    found jsonb;
    rows jsonb[] := '{}';
    unserved bigint := 0;
BEGIN
    problems := '{}';
    FOR q IN SELECT * FROM relay.queue_figures() f ORDER BY f.queue COLLATE "C" LOOP
        rows := array_append(rows, to_jsonb(q) - 'routed' - 'oldest_ready_seconds');
        found := relay.queue_problems(q, newest_relay IS NOT NULL);
        IF q.kind = 'kafka' AND newest_relay IS NULL THEN
            unserved := unserved + (SELECT sum(value::bigint) FROM jsonb_each_text(q.counts - 'dead'));
        ELSIF q.kind = 'kafka' AND NOT (q.paused OR is_explained) AND q.delivered_per_second = 0
              AND NOT found @? '$[*] ? (@.kind != "dead" && @.kind != "stuck_message")'
              AND q.oldest_ready_seconds > 30 AND newest_relay < statement_timestamp() - interval '30 s' THEN
            found := found || jsonb_build_object('kind', 'stalled', 'queue', q.queue, 'seconds', q.oldest_ready_seconds);
        END IF;
        FOR i IN 0 .. jsonb_array_length(found) - 1 LOOP
            problems := array_append(problems, found -> i);
        END LOOP;
    END LOOP;
    IF unserved > 0 THEN
        problems := jsonb_build_object('kind', 'no_relay', 'count', unserved) || problems;
    END IF;
    IF relay.is_misnumbered() THEN
        problems := jsonb_build_object('kind', 'misnumbered') || problems;
    END IF;
    queues := to_jsonb(rows);
END $$;

-- If a table is locked against reading too, the parts that need it are left out, and the lock is among the problems.
CREATE OR REPLACE FUNCTION relay.status(old_transaction interval DEFAULT '5 minutes') RETURNS jsonb
LANGUAGE plpgsql STABLE AS $$
DECLARE
    problems jsonb[] := ARRAY(SELECT relay.table_locks());
    relays jsonb := '[]';
    receivers jsonb := '[]';
    schedules jsonb := '[]';
    captures jsonb := '[]';
    slot jsonb;
    outbox record;
    queues jsonb := '[]';
    is_whole boolean := true;
BEGIN
    BEGIN
        problems := problems || ARRAY(SELECT relay.relay_problems()) || ARRAY(
            SELECT jsonb_build_object('kind', 'in_doubt', 'transactional_id', transactional_id, 'queues', jsonb_agg(DISTINCT q))
            FROM relay.in_doubt, unnest(in_doubt.queues) q GROUP BY transactional_id);
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'name', name, 'routes', routes, 'reaches_kafka', reaches_kafka,
            'lanes', (SELECT coalesce(jsonb_object_agg(queue, bit_count(lanes::bit(64))), '{}')
                      FROM relay.lanes WHERE relay = r.id)) ORDER BY name), '[]')
        INTO relays FROM relay.relays r WHERE expires_at > statement_timestamp();
        outbox := relay.queue_status(to_jsonb(problems) @? '$[*] ? (@.kind != "housekeeping" && !exists(@.queue ? (@ != null)))');
        queues := outbox.queues;
        problems := problems || outbox.problems
            || ARRAY(SELECT jsonb_build_object('kind', 'paused', 'queue', pattern) FROM relay.pauses)
            || ARRAY(SELECT relay.capture_problems()) || ARRAY(SELECT relay.adoption_problems())
            || ARRAY(SELECT trouble || jsonb_build_object('receiver', name, 'group', consumer_group)
                     FROM relay.live_receivers, jsonb_array_elements(troubles) trouble);
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'name', name, 'group', consumer_group, 'topics', topics, 'running', running,
            'queues', ARRAY(SELECT q.name FROM relay.queues q WHERE q.name = ANY (r.queues) ORDER BY 1)) ORDER BY name), '[]')
        INTO receivers FROM relay.live_receivers r;
        SELECT coalesce(jsonb_agg(jsonb_build_object(
            'name', name, 'cron', cron, 'timezone', timezone, 'queue', queue, 'since', since, 'next_at', next_at,
            'error', error, 'now', statement_timestamp()) ORDER BY name), '[]')
        INTO schedules FROM relay.schedules;
        captures := relay.capture_figures();
        slot := relay.slot_figures();
    EXCEPTION WHEN lock_not_available THEN
        is_whole := false;
        IF problems = '{}' THEN
            RAISE;
        END IF;
    END;
    problems := problems || ARRAY(SELECT relay.old_transactions(old_transaction));
    RETURN relay.legible(jsonb_build_object(
        'queues', queues, 'relays', relays, 'receivers', receivers, 'schedules', schedules, 'captures', captures,
        'slot', slot, 'problems', problems, 'complete', is_whole)::text)::jsonb;
END $$;
