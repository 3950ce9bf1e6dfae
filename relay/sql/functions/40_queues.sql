-- Pull queues: declaring them, and what a receiver does with a lease.

CREATE OR REPLACE FUNCTION relay.pull_queue(name text) RETURNS relay.queues LANGUAGE plpgsql STABLE AS $$
DECLARE
    q relay.queues;
BEGIN
    SELECT * INTO q FROM relay.queues WHERE queues.name = pull_queue.name;
    IF NOT FOUND THEN
        PERFORM relay.refuse(format('%L is not a pull queue: declare it with SELECT relay.create_queue(%1$L)', name),
                             code => 'RL002');
    END IF;
    RETURN q;
END $$;

CREATE OR REPLACE FUNCTION relay.positive(name text, value interval) RETURNS interval LANGUAGE plpgsql AS $$
BEGIN
    IF (value > interval '0' AND value <= interval '100 years') IS NOT TRUE THEN
        PERFORM relay.refuse(format('%s must be above zero and at most 100 years, not %L', name, value));
    END IF;
    RETURN value;
END $$;

-- Takes in messages that were sent before the queue was declared, in order. Returns the number of the first that
-- it had to leave, which no later message of a key may overtake. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.adopt(queue text, most integer) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    sent record;
BEGIN
    FOR sent IN
        SELECT address, seq FROM relay.undelivered o WHERE o.queue = adopt.queue AND o.stage = 'push' ORDER BY o.seq
    LOOP
        most := most - 1;
        UPDATE relay.outbox
        SET stage = 'pull', xid = pg_current_xact_id(), due_at = clock_timestamp(), attempts = 0, fault = NULL
        WHERE ctid = (SELECT ctid FROM relay.outbox WHERE ctid = sent.address FOR UPDATE SKIP LOCKED);
        IF NOT FOUND OR most = 0 THEN
            RETURN sent.seq;
        END IF;
    END LOOP;
    RETURN NULL;
END $$;

-- Calling it again replaces the settings.
CREATE OR REPLACE FUNCTION relay.create_queue(
    name text, lease interval DEFAULT '10 seconds', retry_initial interval DEFAULT '1 second',
    retry_max interval DEFAULT '5 minutes', max_attempts integer DEFAULT NULL, keep_delivered interval DEFAULT '24 hours'
) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM relay.check_queue_name(name), relay.positive('lease', lease), relay.positive('retry_initial', retry_initial),
            relay.positive('retry_max', retry_max);
    IF keep_delivered IS DISTINCT FROM '0' THEN
        PERFORM relay.positive('keep_delivered', keep_delivered);
    END IF;
    IF max_attempts < 1 THEN
        PERFORM relay.refuse(format('max_attempts must be at least 1, or null for no limit, not %s', max_attempts));
    END IF;
    INSERT INTO relay.queues VALUES (name, lease, retry_initial, retry_max, max_attempts, keep_delivered)
    ON CONFLICT ON CONSTRAINT queues_pkey DO UPDATE
    SET lease = excluded.lease, retry_initial = excluded.retry_initial, retry_max = excluded.retry_max,
        max_attempts = excluded.max_attempts, keep_delivered = excluded.keep_delivered;
    PERFORM relay.adopt(name, NULL);
END $$;

-- Returns how many messages it removed. History stays until it expires.
CREATE OR REPLACE FUNCTION relay.drop_queue(name text, force boolean DEFAULT false) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    removed bigint;
BEGIN
    PERFORM relay.pull_queue(name);
    IF force IS NOT TRUE AND EXISTS (SELECT FROM relay.undelivered WHERE queue = name) THEN
        PERFORM relay.refuse(format('the queue %L still has messages', name),
                             'Receive or move them first, or pass force => true to delete them.', 'RL003');
    END IF;
    DELETE FROM relay.outbox WHERE queue = name AND force;
    GET DIAGNOSTICS removed = ROW_COUNT;
    DELETE FROM relay.wakeups WHERE queue = name;
    DELETE FROM relay.floors WHERE queue = name;
    DELETE FROM relay.queues WHERE queues.name = drop_queue.name;
    RETURN removed;
END $$;

-- Locks the leased rows, in the order of their tokens, or raises. If a take-over is under way it waits for the
-- outcome, which is what makes an ack happen at most once. Plan: outbox_lease.
CREATE OR REPLACE FUNCTION relay.lock_leased(tokens uuid[]) RETURNS tid[] LANGUAGE plpgsql AS $$
DECLARE
    rows tid[] := ARRAY(
        SELECT ctid FROM relay.outbox WHERE lease_token = ANY (tokens) ORDER BY lease_token FOR UPDATE);
BEGIN
    IF cardinality(rows) IS DISTINCT FROM cardinality(tokens) THEN
        PERFORM relay.refuse('the lease is lost: the message was acked already, removed, or leased to another receiver',
                             'Roll back. The work is done, or is now another receiver''s.', 'RL001');
    END IF;
    RETURN rows;
END $$;

CREATE OR REPLACE FUNCTION relay.ack_all(tokens uuid[]) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    rows tid[];
BEGIN
    -- One message, as a worker acks them, takes one statement. If its number is taken in history, the long way finds another.
    IF cardinality(tokens) = 1 THEN
        WITH gone AS (
            DELETE FROM relay.outbox o WHERE lease_token = tokens[1] AND size < 8000
              AND (SELECT true FROM relay.history h WHERE h.queue = o.queue AND h.first_seq = o.seq) IS NULL
              AND (SELECT keep_delivered > '0' FROM relay.queues WHERE name = o.queue)
            RETURNING *, clock_timestamp() AS moment)
        INSERT INTO relay.history (delivered_at, expires_at, first_seq, last_seq, count, queue, messages)
        SELECT moment, moment + (SELECT keep_delivered FROM relay.queues WHERE name = queue), seq, seq, 1, queue,
               ARRAY[(seq, created_at, deliver_at, id, attempts, key, headers, payload, payload_bytes, last_error, version,
                      key_bytes)::relay.delivered]
        FROM gone;
        IF FOUND THEN
            RETURN;
        END IF;
    END IF;
    rows := relay.lock_leased(tokens);
    -- A large message gets a history row of its own: one value cannot exceed 1 GB.
    PERFORM relay.archive(queue, array_agg(ctid), (relay.pull_queue(queue)).keep_delivered)
    FROM (SELECT ctid, queue, size, seq FROM relay.outbox WHERE ctid = ANY (rows) OFFSET 0) acked
    GROUP BY queue, CASE WHEN size > 65536 THEN seq END;
END $$;

CREATE OR REPLACE FUNCTION relay.ack(lease_tokens uuid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM relay.ack_all(lease_tokens);
END $$;

-- Returns the new expiry, which is never earlier than the old.
CREATE OR REPLACE FUNCTION relay.renew(lease_tokens uuid[], lease interval DEFAULT NULL) RETURNS timestamptz
LANGUAGE plpgsql AS $$
DECLARE
    rows tid[] := relay.lock_leased(lease_tokens);
    moment timestamptz := clock_timestamp();
    expiry timestamptz;
BEGIN
    WITH renewed AS (
        UPDATE relay.outbox o SET (lease_expires_at, due_at) = (
            SELECT until, until + (o.due_at - o.lease_expires_at) FROM greatest(
                o.lease_expires_at, moment + relay.positive('lease', coalesce(lease, (relay.pull_queue(o.queue)).lease))
            ) until)
        WHERE ctid = ANY (rows) RETURNING o.lease_expires_at
    )
    SELECT min(lease_expires_at) INTO expiry FROM renewed;
    RETURN expiry;
END $$;

CREATE OR REPLACE FUNCTION relay.is_spent(attempts integer, excused integer, max_attempts integer) RETURNS boolean
LANGUAGE sql IMMUTABLE RETURN attempts - coalesce(excused, 0) >= max_attempts;

-- Ends the lease of a locked row after a failure. It is due again after the delay or the queue's backoff, or dead.
CREATE OR REPLACE FUNCTION relay.give_back(place tid, delay interval, error text, trace text, is_excused boolean)
RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    q relay.queues := relay.pull_queue((SELECT queue FROM relay.outbox WHERE ctid = place));
    is_dead boolean := NOT is_excused AND (
        SELECT relay.is_spent(attempts, excused, q.max_attempts) FROM relay.outbox WHERE ctid = place);
BEGIN
    UPDATE relay.outbox SET
        lease_token = NULL, lease_expires_at = NULL, last_error = left(error, 1000), traceback = trace,
        excused = coalesce(excused, 0) + is_excused::integer, lapses = CASE WHEN is_excused THEN lapses END,
        stage = CASE WHEN is_dead THEN 'dead' ELSE stage END,
        due_at = CASE WHEN is_dead THEN NULL ELSE clock_timestamp()
            + greatest(coalesce(delay, relay.backoff(attempts, q.retry_initial, q.retry_max)), '0') END
    WHERE ctid = place;
END $$;

CREATE OR REPLACE FUNCTION relay.nack(lease_token uuid, delay interval DEFAULT NULL, error text DEFAULT NULL)
RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM relay.give_back((relay.lock_leased(ARRAY[lease_token]))[1], delay, error, NULL, is_excused => false);
END $$;

CREATE OR REPLACE FUNCTION relay.ack(lease_token uuid) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM relay.ack_all(ARRAY[lease_token]);
END $$;

CREATE OR REPLACE FUNCTION relay.renew(lease_token uuid, lease interval DEFAULT NULL) RETURNS timestamptz
LANGUAGE sql RETURN relay.renew(ARRAY[lease_token], lease);

-- A literal or a driver's string could be a token or an array of them; PostgreSQL settles that on text.
CREATE OR REPLACE FUNCTION relay.tokens(given text) RETURNS uuid[] LANGUAGE sql
RETURN CASE WHEN given LIKE '{%' THEN given::uuid[] ELSE ARRAY[given::uuid] END;

CREATE OR REPLACE FUNCTION relay.ack(lease_token text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    PERFORM relay.ack_all(relay.tokens(lease_token));
END $$;

CREATE OR REPLACE FUNCTION relay.renew(lease_token text, lease interval DEFAULT NULL) RETURNS timestamptz
LANGUAGE sql RETURN relay.renew(relay.tokens(lease_token), lease);
