-- Who may call what, and the settings that each entry point runs under.

-- Entry points run as the schema's owner, so a role needs no rights on the tables. Those that are `pinned`
-- run with the planner held to ordered index scans: the outbox swings between empty and huge faster than its
-- statistics do, and a plan made for one is ruinous for the other.
CREATE OR REPLACE VIEW relay.entry_points AS
SELECT p.oid::regprocedure AS function, e.access, e.pinned
FROM (VALUES
    ('{send,receive,admin}'::text[], true, '{cancel}'::name[]),
    ('{send,receive,admin}', false, '{first_seen,check_message}'),
    ('{receive,admin}', false, '{is_newer,claim}'),
    ('{receive,admin}', true, '{receive,renew,ack,nack}'),
    ('{receive,run,admin}', true, '{prune}'),
    ('{receive,run,admin}', false, '{wait,last_seq}'),
    ('{run,admin}', true, '{discover,promote_all,fetch,fetch_retries,cleared,remaining,settle,fail}'),
    ('{run,admin}', false, '{wait_and_fetch,heartbeat,leave,backlog,status}'),
    ('{admin}', false, '{create_queue,drop_queue,set_max_message_bytes,pause,resume,act,find}'),
    ('{}', false, '{wake}')
) e (access, pinned, names)
JOIN pg_proc p ON p.proname = ANY (e.names) AND p.pronamespace = 'relay'::regnamespace;

CREATE OR REPLACE FUNCTION relay.grant(access text, role name) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    entry regprocedure;
BEGIN
    IF (access IN ('send', 'receive', 'run', 'admin')) IS NOT TRUE THEN
        PERFORM relay.refuse(format('access must be send, receive, run or admin, not %L', access));
    END IF;
    EXECUTE format('GRANT USAGE ON SCHEMA relay TO %1$I; GRANT SELECT ON relay.migrations TO %1$I', role);
    FOR entry IN
        SELECT e.function FROM relay.entry_points e WHERE "grant".access = ANY (e.access)
        UNION ALL
        SELECT oid FROM pg_proc
        WHERE pronamespace = 'relay'::regnamespace
          AND (proname = 'send' AND access <> 'run' OR proname = 'turn' AND access = 'admin')
    LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %I', entry, role);
    END LOOP;
    IF access <> 'run' THEN
        EXECUTE format('GRANT INSERT (queue, payload, payload_bytes, tombstone, key, headers, deliver_at, id) '
                       'ON relay.outbox TO %1$I; GRANT USAGE ON relay.seq, relay.queues_number_seq TO %1$I; '
                       'GRANT SELECT (name) ON relay.queues TO %1$I', role);
    END IF;
    IF access = 'admin' THEN
        EXECUTE format('GRANT SELECT ON relay.messages, relay.queues TO %1$I; GRANT SELECT, DELETE, '
                       'UPDATE (queue, payload, payload_bytes, tombstone, key, headers, deliver_at) '
                       'ON relay.outbox TO %1$I', role);
    END IF;
END $$;

REVOKE ALL ON ALL FUNCTIONS IN SCHEMA relay FROM PUBLIC;

DO $$
DECLARE
    entry record;
BEGIN
    FOR entry IN SELECT * FROM relay.entry_points LOOP
        EXECUTE format('ALTER FUNCTION %s SECURITY DEFINER SET search_path = pg_catalog, pg_temp', entry.function)
            || CASE WHEN entry.access <> '{}' THEN ' SET jit = off' ELSE '' END
            -- A backend that waits for a lock does not notice that its relay has given up and connected anew.
            || CASE WHEN 'run' = ANY (entry.access) THEN ' SET lock_timeout = ''5s''' ELSE '' END
            || CASE WHEN entry.pinned THEN ' SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off'
                ' SET plan_cache_mode = force_generic_plan' ELSE '' END;
    END LOOP;
END $$;

-- An application can lock a row in the instant between settle's look and its delete. Then it gives up and retries.
ALTER FUNCTION relay.settle SET lock_timeout = '200ms' SET work_mem = '32MB';
-- A page passes through memory, and should not spill to disk.
ALTER FUNCTION relay.fetch SET work_mem = '32MB';
ALTER FUNCTION relay.wait_and_fetch SET work_mem = '32MB';
