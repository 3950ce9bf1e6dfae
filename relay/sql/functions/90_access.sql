-- Who may call what, and the settings that each entry point runs under.

-- Entry points run as the schema's owner, so a role needs no rights on the tables. Those that are `pinned`
-- run with the planner held to ordered index scans: the outbox swings between empty and huge faster than its
-- statistics do, and a plan made for one is ruinous for the other.
CREATE OR REPLACE VIEW relay.entry_points AS
SELECT p.oid::regprocedure AS function, e.access, e.pinned
FROM (VALUES
    ('{send,receive,admin}'::text[], true, '{cancel}'::name[]),
    ('{send,receive,admin}', false, '{first_seen,check_message,key_text,schedule,unschedule}'),
    ('{receive,admin}', false, '{is_newer,claim}'),
    ('{receive,admin}', true, '{receive,renew,ack,nack}'),
    ('{receive,admin}', true, '{receive_for_handlers,begin_job,end_job,keep_leases,announce_alone,end_leases,note_start,set_aside}'),
    ('{receive,admin}', false, '{wait,jobs_of,report_receiver,remove_receiver,aside_queue}'),
    ('{receive,run,admin}', false, '{coming_schedules,tick}'),
    ('{receive,run,admin}', true, '{prune}'),
    ('{receive,run,admin}', false, '{last_seq}'),
    ('{run,admin}', true, '{discover,used_queues,promote_all,fetch,review,cleared,remaining,claim_lanes,record_failures}'),
    ('{run,admin}', true, '{archive_receipts,mend_numbering,backlog,record_deliveries,drop_pending,resolve_doubt}'),
    ('{run,admin}', false, '{claim_transactional_id,write_pending,doubts,note_destinations}'),
    ('{run,admin}', false, '{wait_and_fetch,add_member,renew_member,leave,status,recent_queues}'),
    ('{run,admin}', false, '{claim_stream,release_stream,log_captures,note_layout,note_gap}'),
    ('{run,admin}', false, '{mark_log,has_read_log,slot_figures,check_log_access}'),
    ('{run,admin}', true, '{advance_stream,open_for_changes}'),
    ('{admin}', false, '{create_queue,drop_queue,set_max_message_bytes,pause,resume,act,find,legible,shown_key}'),
    ('{admin}', false, '{history_ends,lacks_tombstone,copies_elsewhere,undelivered_of,erase_traces,give_up_transaction}'),
    ('{admin}', false, '{take_back,skip,is_skip_waiting,make_due}'),
    ('{admin}', false, '{browse,message_at,neighbours,queue_details,past_rates,lift_pause}'),
    ('{admin}', true, '{forget_ids,reopen_versions}'),
    ('{}', false, '{wake,refuse_unreadable,drop_receipts,send_adopted,refuse_truncate}'),
    ('{}', true, '{pass_by_delivered}')
) e (access, pinned, names)
JOIN pg_proc p ON p.proname = ANY (e.names) AND p.pronamespace = 'relay'::regnamespace;

-- All that an access may call: the entry points, and the functions that run with the caller's own rights.
CREATE OR REPLACE VIEW relay.callable AS
SELECT function, access FROM relay.entry_points
UNION ALL
SELECT p.oid::regprocedure, f.access FROM (VALUES ('{send,receive,admin}'::text[], 'send'), ('{admin}', 'turn')) f (access, name)
JOIN pg_proc p ON p.proname = f.name AND p.pronamespace = 'relay'::regnamespace;

CREATE OR REPLACE FUNCTION relay.grant(access text, role name) RETURNS void LANGUAGE plpgsql
SET search_path = pg_catalog, pg_temp AS $$
DECLARE
    entry regprocedure;
BEGIN
    IF (access IN ('send', 'receive', 'run', 'admin')) IS NOT TRUE THEN
        PERFORM relay.refuse(format('access must be send, receive, run or admin, not %L', access));
    END IF;
    EXECUTE format('GRANT USAGE ON SCHEMA relay TO %1$I; GRANT SELECT ON relay.migrations TO %1$I', role);
    FOR entry IN SELECT e.function FROM relay.callable e WHERE "grant".access = ANY (e.access) LOOP
        EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %I', entry, role);
    END LOOP;
    IF access <> 'run' THEN
        EXECUTE format('GRANT INSERT (queue, payload, payload_bytes, tombstone, key, key_bytes, headers, deliver_at, id) '
                       'ON relay.outbox TO %1$I; GRANT USAGE ON relay.seq, relay.queues_number_seq TO %1$I; '
                       'GRANT SELECT (name) ON relay.queues TO %1$I', role);
    END IF;
    IF access = 'admin' THEN
        EXECUTE format('GRANT SELECT ON relay.messages, relay.queues TO %1$I; GRANT SELECT, DELETE, '
                       'UPDATE (queue, payload, payload_bytes, tombstone, key, key_bytes, headers, deliver_at) '
                       'ON relay.outbox TO %1$I', role);
    END IF;
END $$;

-- A function that this migration has added is kept from PUBLIC, and given to whoever has its access already. One
-- function that was there before stands for each access. Rights on the older functions stay as they are.
DO $$
DECLARE
    added regprocedure;
    holder oid;
BEGIN
    FOR added IN
        SELECT oid FROM pg_proc WHERE pronamespace = 'relay'::regnamespace
        EXCEPT SELECT unnest(nullif(current_setting('relay.older_functions', true), '')::oid[])
    LOOP
        EXECUTE format('REVOKE ALL ON FUNCTION %s FROM PUBLIC', added);
        FOR holder IN
            SELECT acl.grantee
            FROM relay.callable e, pg_proc p, aclexplode(p.proacl) acl,
                 (VALUES ('send', 'cancel'), ('receive', 'receive'), ('run', 'leave'), ('admin', 'act')) sign (access, name)
            WHERE e.function = added AND sign.access = ANY (e.access)
              AND p.pronamespace = 'relay'::regnamespace AND p.proname = sign.name
              AND p.oid = ANY (nullif(current_setting('relay.older_functions', true), '')::oid[])
        LOOP
            EXECUTE format('GRANT EXECUTE ON FUNCTION %s TO %s', added,
                           CASE holder WHEN 0 THEN 'PUBLIC' ELSE holder::regrole::text END);
        END LOOP;
    END LOOP;
END $$;

DO $$
DECLARE
    entry record;
BEGIN
    FOR entry IN SELECT * FROM relay.entry_points LOOP
        EXECUTE format('ALTER FUNCTION %s SECURITY DEFINER SET search_path = pg_catalog, pg_temp', entry.function)
            || CASE WHEN entry.access <> '{}' THEN ' SET jit = off' ELSE '' END
            -- A backend that waits for a lock does not notice that its relay has given up and connected anew.
            || CASE WHEN 'run' = ANY (entry.access) THEN ' SET lock_timeout = ''2s''' ELSE '' END
            || CASE WHEN entry.pinned THEN ' SET enable_seqscan = off SET enable_bitmapscan = off SET enable_sort = off'
                ' SET plan_cache_mode = force_generic_plan' ELSE '' END;
    END LOOP;
END $$;

-- Housekeeping gives way at once, and status reports a lock instead of waiting for it.
ALTER FUNCTION relay.prune SET lock_timeout = '10ms';
ALTER FUNCTION relay.archive_receipts SET lock_timeout = '500ms' SET work_mem = '32MB';
ALTER FUNCTION relay.mend_numbering SET lock_timeout = '500ms';
ALTER FUNCTION relay.take_back SET lock_timeout = '2s';
ALTER FUNCTION relay.pause SET lock_timeout = '5s';
ALTER FUNCTION relay.lift_pause SET lock_timeout = '5s';
ALTER FUNCTION relay.status SET lock_timeout = '1s' SET enable_seqscan = off SET enable_bitmapscan = off;
-- A page passes through memory, and should not spill to disk.
ALTER FUNCTION relay.fetch SET work_mem = '32MB';
ALTER FUNCTION relay.wait_and_fetch SET work_mem = '32MB';
