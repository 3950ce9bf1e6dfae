-- What relay.Worker and relay.Inbox need beyond the public functions.

-- Messages of up to about `budget` bytes, among them at most one suspect: one whose lease has run out before.
CREATE OR REPLACE FUNCTION relay.receive_for_handlers(queue text, most integer, budget bigint, takes_suspect boolean)
RETURNS TABLE (
    id text, key text, value bytea, headers text, attempts integer, lease_token text, lease_seconds float8, age float8,
    lapses integer, key_bytes bytea
) LANGUAGE plpgsql AS $$
BEGIN
    -- A lease that a crash forgets is only a lease that ran out early, so its commit need not wait for the disk.
    PERFORM set_config('synchronous_commit', 'off', true);
    RETURN QUERY
    SELECT m.id::text, m.key, coalesce(convert_to(m.payload::text, 'UTF8'), m.payload_bytes), m.headers::text, m.attempts,
           m.lease_token::text, date_part('epoch', m.lease_expires_at - statement_timestamp()),
           date_part('epoch', statement_timestamp() - greatest(m.created_at, m.deliver_at)),
           CASE WHEN m.attempts > 1 THEN relay.lapses_of(m.lease_token) ELSE 0 END, m.key_bytes
    FROM relay.lease(queue, most, NULL, budget, is_for_handlers => true, takes_suspect => takes_suspect) m;
END $$;

-- Volatile, so that it sees a lease that its caller's statement has just made. Plan: outbox_lease.
CREATE OR REPLACE FUNCTION relay.lapses_of(token uuid) RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    RETURN (SELECT coalesce(lapses, 0) FROM relay.outbox WHERE lease_token = token);
END $$;

-- Opens a handler's transaction. The lock stops nobody: it shows whose transaction this is, so that it can be ended.
CREATE OR REPLACE FUNCTION relay.begin_job(receiver integer, job integer, tokens uuid[], is_shared boolean)
RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    PERFORM pg_advisory_xact_lock_shared(receiver, job), set_config('relay.job', job::text, true);
    -- A transaction that serves several messages takes locks in an order that no handler chose, so it must never
    -- wait long enough to make another transaction the victim of a deadlock.
    IF is_shared THEN
        PERFORM set_config('lock_timeout', '100ms', true);
    END IF;
    -- At a stricter level, a renewal after the snapshot would fail the ack. So the lock keeps the message instead.
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM relay.lock_leased(tokens);
    END IF;
    RETURN true;
END $$;

-- Comes last before COMMIT, which reports no error after a handler has swallowed one, or has rolled back by itself.
CREATE OR REPLACE FUNCTION relay.end_job(job integer, tokens uuid[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    IF current_setting('relay.job', true) IS DISTINCT FROM job::text THEN
        PERFORM relay.refuse('the handler ended its transaction: leave commit and rollback to relay', code => 'RL004');
    ELSIF tokens <> '{}' THEN
        PERFORM relay.ack_all(tokens);
    END IF;
    RETURN true;
END $$;

-- Renews the leases whose rows are not locked, and returns the tokens that are lost. Plan: outbox_lease.
CREATE OR REPLACE FUNCTION relay.keep_leases(tokens uuid[]) RETURNS SETOF text LANGUAGE plpgsql AS $$
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true), relay.renew(ARRAY(
        SELECT lease_token FROM relay.outbox WHERE lease_token = ANY (tokens) FOR UPDATE SKIP LOCKED));
    RETURN QUERY SELECT token::text FROM unnest(tokens) token
    WHERE (SELECT true FROM relay.outbox WHERE lease_token = token) IS NULL;
END $$;

-- The message is about to run with nothing beside it, so if this lease runs out, it is to blame. Plan: outbox_lease.
CREATE OR REPLACE FUNCTION relay.announce_alone(token uuid) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE relay.outbox SET alone_with = token WHERE lease_token = token;
    RETURN FOUND;
END $$;

-- Ends leases, each given as [token, ending, error, traceback]. Returns the tokens whose rows were locked, to be given
-- again. Safe to repeat. Plan: outbox_lease.
CREATE OR REPLACE FUNCTION relay.end_leases(endings jsonb) RETURNS SETOF text LANGUAGE plpgsql AS $$
DECLARE
    given jsonb;
    token uuid;
    ending text;
    m record;
BEGIN
    FOR given IN SELECT jsonb_array_elements(endings) LOOP
        SELECT given ->> 0, given ->> 1 INTO token, ending;
        SELECT ctid, queue, key, seq INTO m FROM relay.outbox WHERE lease_token = token FOR UPDATE SKIP LOCKED;
        IF NOT FOUND THEN
            RETURN QUERY SELECT token::text FROM relay.outbox WHERE lease_token = token;
        ELSIF ending = 'done' THEN
            PERFORM relay.ack_all(ARRAY[token]);
        ELSIF ending = 'cut_off' THEN  -- as if its worker had died, since the message may be what broke the connection
            UPDATE relay.outbox
            SET lease_expires_at = clock_timestamp(), due_at = clock_timestamp() + (due_at - lease_expires_at)
            WHERE ctid = m.ctid;
        ELSIF ending = 'not_begun' THEN
            UPDATE relay.outbox
            SET attempts = attempts - 1, lease_token = NULL, lease_expires_at = NULL, due_at = clock_timestamp()
            WHERE ctid = m.ctid;
            -- It may no longer be its key's first, if one that was committed late is parked behind it.
            INSERT INTO relay.wakeups SELECT m.queue, clock_timestamp(), m.seq, m.key WHERE m.key IS NOT NULL;
        ELSE
            PERFORM relay.give_back(m.ctid, CASE ending WHEN 'interrupted' THEN interval '0' END, given ->> 2, given ->> 3,
                                    is_excused => ending <> 'failed');
        END IF;
    END LOOP;
END $$;

-- The handlers' transactions that are open, by their locks.
CREATE OR REPLACE FUNCTION relay.jobs_of(receiver integer) RETURNS TABLE (job bigint, pid integer) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY SELECT l.objid::bigint, l.pid FROM pg_locks l
    WHERE l.locktype = 'advisory' AND l.mode = 'ShareLock' AND l.objsubid = 2 AND l.classid = receiver::oid
      AND l.database = (SELECT oid FROM pg_database WHERE datname = current_database());
END $$;

-- A receiver's heartbeat. It counts as alive for `patience`, or the longest lease of its queues. The answer has the
-- receivers that are past that and still have a transaction open, which of the queues are declared, and what to skip.
CREATE OR REPLACE FUNCTION relay.report_receiver(number integer, patience float8, report jsonb) RETURNS jsonb
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    me relay.receivers := jsonb_populate_record(NULL::relay.receivers, report);
    declared text[] := ARRAY(SELECT q.name FROM relay.queues q WHERE q.name = ANY (me.queues));
BEGIN
    PERFORM set_config('synchronous_commit', 'off', true);
    me.number := number;
    me.expires_at := clock_timestamp()
        + greatest(make_interval(secs => patience), (SELECT max(q.lease) FROM relay.queues q WHERE q.name = ANY (declared)));
    INSERT INTO relay.receivers SELECT me.* ON CONFLICT ON CONSTRAINT receivers_pkey DO UPDATE
    SET expires_at = me.expires_at, running = me.running, troubles = me.troubles;
    DELETE FROM relay.receivers gone WHERE gone.number = ANY (ARRAY(
        SELECT r.number FROM relay.receivers r WHERE r.expires_at < clock_timestamp() FOR UPDATE SKIP LOCKED))
      AND NOT EXISTS (SELECT FROM relay.jobs_of(gone.number));
    RETURN jsonb_build_object(
        'declared', declared,
        'frozen', ARRAY(SELECT r.number FROM relay.receivers r WHERE r.expires_at < statement_timestamp()),
        'skips', ARRAY(SELECT jsonb_build_array(topic, s.partition, s."offset")
                       FROM unnest(me.topics) topic JOIN relay.skips s ON s.scope = me.consumer_group || '/' || topic));
END $$;

CREATE OR REPLACE FUNCTION relay.remove_receiver(number integer) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE relay.receivers r SET expires_at = '-infinity' WHERE r.number = remove_receiver.number;
    RETURN FOUND;
END $$;

-- For an operator: fails the leased messages with this id, and returns how many. Their worker ends the handler's
-- transaction at its next renewal. Plan: outbox_id.
CREATE OR REPLACE FUNCTION relay.take_back(id uuid) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    rows tid[] := ARRAY(
        SELECT ctid FROM relay.outbox o WHERE o.id = take_back.id AND o.stage = 'pull' AND o.lease_token IS NOT NULL FOR UPDATE);
BEGIN
    PERFORM relay.give_back(place, NULL, 'taken back by an operator', NULL, is_excused => false) FROM unnest(rows) place;
    RETURN cardinality(rows);
END $$;

-- The live receivers, for status.
CREATE OR REPLACE VIEW relay.live_receivers AS
SELECT * FROM relay.receivers WHERE expires_at > statement_timestamp();

-- For tests: makes a queue's scheduled messages due, in order of time.
CREATE OR REPLACE FUNCTION relay.make_due(queue text) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    place tid;
    rows tid[] := ARRAY(
        SELECT ctid FROM relay.outbox o WHERE o.queue = make_due.queue AND o.stage = 'scheduled' ORDER BY o.due_at, o.seq);
BEGIN
    FOREACH place IN ARRAY rows LOOP
        UPDATE relay.outbox SET deliver_at = NULL WHERE ctid = place;
    END LOOP;
    RETURN cardinality(rows);
END $$;
