-- Leasing from a pull queue. It may run inside a long transaction, so it skips whatever is locked.
--
-- A message found behind another of its key is parked: it leaves outbox_due, so no later call walks over it.
-- Whatever removes a message leaves a wakeup, and a later call unparks the key's next one. A receiver locks a row
-- before it decides to park it, and a wakeup is used up only under that same lock, so none is missed.

CREATE OR REPLACE FUNCTION relay.wake() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO relay.wakeups VALUES (OLD.queue, clock_timestamp(), OLD.seq, OLD.key);
    RETURN OLD;
END $$;

CREATE OR REPLACE TRIGGER wake_on_delete BEFORE DELETE ON relay.outbox FOR EACH ROW
WHEN (OLD.stage = 'pull' AND OLD.key IS NOT NULL) EXECUTE FUNCTION relay.wake();

CREATE OR REPLACE TRIGGER wake_on_move AFTER UPDATE OF seq, stage, queue, key, key_bytes, deliver_at ON relay.outbox FOR EACH ROW
WHEN (OLD.stage = 'pull' AND OLD.key IS NOT NULL AND (NEW.stage <> 'pull' OR NEW.seq <> OLD.seq))
EXECUTE FUNCTION relay.wake();

-- Plan: the primary key of wakeups, then outbox_key.
CREATE OR REPLACE FUNCTION relay.unpark(queue text, since timestamptz, most integer) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    wakeup record;
    next record;
    used tid[] := '{}';
    unparked integer := 0;
BEGIN
    LOOP
        FOR wakeup IN
            SELECT w.ctid, w.key, w.at FROM relay.wakeups w WHERE w.queue = unpark.queue AND w.at > since
            ORDER BY w.at, w.seq LIMIT most - unparked FOR UPDATE SKIP LOCKED
        LOOP
            since := wakeup.at;
            SELECT o.ctid, o.attempts INTO next FROM relay.outbox o
            WHERE o.queue = unpark.queue AND o.key = wakeup.key AND o.stage = 'pull'
            ORDER BY relay.turn(o.stage, o.attempts, o.seq) LIMIT 1;
            IF FOUND AND next.attempts = 0 THEN
                UPDATE relay.outbox SET due_at = coalesce(due_at, clock_timestamp())
                WHERE ctid = (SELECT ctid FROM relay.outbox WHERE ctid = next.ctid FOR UPDATE SKIP LOCKED);
                CONTINUE WHEN NOT FOUND;
                unparked := unparked + 1;
            END IF;
            used := used || wakeup.ctid;
        END LOOP;
        EXIT WHEN NOT FOUND OR unparked >= most;
    END LOOP;
    IF used <> '{}' THEN
        DELETE FROM relay.wakeups WHERE ctid = ANY (used);
    END IF;
    RETURN unparked;
END $$;

-- Of these locked rows, parks each that waits behind another, along with the rest of its key. Plan: outbox_key.
CREATE OR REPLACE FUNCTION relay.park(rows tid[]) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    WITH parked AS (UPDATE relay.outbox SET due_at = NULL WHERE ctid = ANY (ARRAY(
        SELECT follower.ctid FROM (
            SELECT c.queue, c.key, min(c.seq) AS seq
            FROM (SELECT queue, key, seq FROM relay.outbox WHERE ctid = ANY (rows) AND attempts = 0 OFFSET 0) c
            WHERE (
                SELECT true FROM relay.outbox h
                WHERE h.queue = c.queue AND h.key = c.key AND h.stage = 'pull'
                  AND relay.turn(h.stage, h.attempts, h.seq) < c.seq
                ORDER BY relay.turn(h.stage, h.attempts, h.seq) DESC LIMIT 1)
            GROUP BY c.queue, c.key
        ) behind, LATERAL (
            SELECT f.ctid FROM relay.outbox f
            WHERE f.queue = behind.queue AND f.key = behind.key AND f.stage = 'pull'
              AND relay.turn(f.stage, f.attempts, f.seq) >= behind.seq AND isfinite(f.due_at)
            ORDER BY relay.turn(f.stage, f.attempts, f.seq) FOR UPDATE SKIP LOCKED
        ) follower)) RETURNING queue, key, seq, xid)
    -- Others cannot see a row that this very transaction put in the queue, and may use up its wakeup meanwhile.
    INSERT INTO relay.wakeups
    SELECT queue, clock_timestamp(), min(seq), key FROM parked WHERE xid = pg_current_xact_id() GROUP BY queue, key;
END $$;

-- Raises the time from which receive() scans, so that it does not walk over the deleted rows that an old snapshot
-- keeps. The floor may pass a moment once every transaction that had written by then has ended. Once a minute it
-- is worked out from the beginning, in case the clock was set back.
CREATE OR REPLACE FUNCTION relay.raise_floor(queue text, old relay.floors) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    next_xid xid8 := pg_snapshot_xmax(pg_current_snapshot());
    new relay.floors := old;
    since timestamptz := old.floor;
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed'
       OR NOT pg_try_advisory_xact_lock(hashtext('relay.floor'), hashtext(queue)) THEN
        RETURN;
    END IF;
    DELETE FROM relay.floors f WHERE f.queue = raise_floor.queue AND f.at >= coalesce(old.at, '-infinity');
    IF (old.swept_at BETWEEN moment - interval '1 minute' AND moment) IS NOT TRUE THEN
        since := '-infinity';
        new.swept_at := moment;
        new.floor := coalesce(old.floor, since);
    END IF;
    IF old.at IS NULL OR old.mark_xid <= pg_snapshot_xmin(pg_current_snapshot()) OR since = '-infinity' THEN
        new.floor := least(
            CASE WHEN old.mark_xid <= pg_snapshot_xmin(pg_current_snapshot()) THEN old.mark_at ELSE new.floor END,
            moment,
            (SELECT min(first.due_at) FROM unnest('{scheduled,pull}'::relay.stage[]) s, LATERAL (
                SELECT o.due_at FROM relay.outbox o WHERE o.queue = raise_floor.queue AND o.stage = s AND o.due_at >= since
                ORDER BY o.due_at, o.seq LIMIT 1) first),
            (SELECT w.at FROM relay.wakeups w WHERE w.queue = raise_floor.queue AND w.at >= since
             ORDER BY w.at, w.seq LIMIT 1));
        new.mark_at := moment - interval '10 ms';
        -- In a transaction that has written, next_xid() is its own id, which can be lower than xmax.
        new.mark_xid := greatest(next_xid, (relay.next_xid() + 1)::text::xid8);
    END IF;
    INSERT INTO relay.floors VALUES (queue, moment, new.floor, new.mark_at, new.mark_xid, new.swept_at);
    IF date_trunc('second', moment) IS DISTINCT FROM date_trunc('second', old.at) THEN
        PERFORM relay.prune();  -- there may be no daemon to do it
    END IF;
END $$;

-- Fails each leased message that no receiver could read, and returns the others. Plan: outbox_lease.
CREATE OR REPLACE FUNCTION relay.give_back_unreadable(leased relay.received[]) RETURNS relay.received[]
LANGUAGE plpgsql AS $$
DECLARE
    message relay.received;
    problem text;
    readable relay.received[] := '{}';
BEGIN
    FOREACH message IN ARRAY leased LOOP
        problem := (SELECT relay.encoding_problem(o) FROM relay.outbox o WHERE o.lease_token = message.lease_token);
        IF problem IS NULL THEN
            readable := readable || message;
        ELSE
            PERFORM relay.nack(message.lease_token, error => problem);
        END IF;
    END LOOP;
    RETURN readable;
END $$;

-- A worker has many messages leased when it dies, and only one may be to blame. So a lease of these locked rows that has
-- run out is excused, unless the message was running alone. Then it counts, and so do the two that made it a suspect.
CREATE OR REPLACE FUNCTION relay.note_lapses(rows tid[]) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    UPDATE relay.outbox SET
        lease_token = NULL, lease_expires_at = NULL, last_error = 'the lease ran out', traceback = NULL,
        lapses = coalesce(lapses, 0) + 1,
        excused = coalesce(excused, 0) + CASE WHEN alone_with = lease_token THEN -least(2, coalesce(excused, 0)) ELSE 1 END
    WHERE ctid = ANY (rows) AND lease_token IS NOT NULL;
    RETURN FOUND;
END $$;

-- Leases messages until it has enough or has spent the `budget` of bytes. For handlers, a message whose lease has run out
-- is a suspect, and it takes at most one. Plan: outbox_due from the floor, then each row by its address.
CREATE OR REPLACE FUNCTION relay.lease(
    queue text, max_messages integer, lease interval, budget bigint, is_for_handlers boolean, takes_suspect boolean
) RETURNS SETOF relay.received LANGUAGE plpgsql SET lock_timeout = 0 AS $$
DECLARE
    q relay.queues := relay.pull_queue(queue);
    floor relay.floors;
    since timestamptz;
    moment timestamptz;
    rows tid[];
    unadopted bigint;
    keyed boolean;
    spent boolean;
    has_suspect boolean;
    bytes bigint;
    contested tid[] := '{}';
    step integer := max_messages;
    leased relay.received[] := '{}';
BEGIN
    IF (max_messages BETWEEN 1 AND 10000) IS NOT TRUE THEN
        PERFORM relay.refuse(format('max_messages must be from 1 to 10000, not %L', max_messages));
    END IF;
    lease := relay.positive('lease', coalesce(lease, q.lease));
    IF relay.is_paused(queue) THEN
        RETURN;
    ELSIF relay.is_ahead_of_sequence(q.name, 'pull') OR pg_sequence_last_value('relay.queues_number_seq') IS NULL THEN
        PERFORM relay.mend_numbering();
    END IF;
    SELECT * INTO floor FROM relay.floors f WHERE f.queue = q.name ORDER BY f.at DESC LIMIT 1;
    since := CASE WHEN floor.at <= clock_timestamp() THEN floor.floor - interval '1 microsecond' ELSE '-infinity' END;
    unadopted := relay.adopt(queue, 1000);
    PERFORM relay.promote(queue, max_messages, 256, since), relay.unpark(queue, since, max_messages);

    LOOP
        -- Two receivers can each see a different first message of a key, if one was committed late.
        -- outbox_key lets only one of them through; the other passes that message by.
        BEGIN
            moment := clock_timestamp();
            WITH due AS (
                SELECT o.ctid, o.key, o.size, relay.is_spent(o.attempts, o.excused, q.max_attempts) AS is_spent,
                       is_for_handlers AND num_nonnulls(o.lease_token, o.lapses) > 0 AS is_suspect
                FROM relay.outbox o
                WHERE o.queue = q.name AND o.stage = 'pull' AND o.ctid <> ALL (contested)
                  AND (o.key IS NULL OR o.seq > unadopted IS NOT TRUE)
                  AND (takes_suspect OR num_nonnulls(o.lease_token, o.lapses) = 0)
                  AND o.due_at BETWEEN since AND least(moment, (leased[1]).lease_expires_at)  -- none twice in a call
                ORDER BY o.due_at, o.seq LIMIT least(step, max_messages - cardinality(leased)) FOR UPDATE SKIP LOCKED
            ), counted AS (
                SELECT *, sum(size) OVER so_far - size AS bytes_before, sum(is_suspect::integer) OVER so_far AS suspects
                FROM due WINDOW so_far AS (ROWS UNBOUNDED PRECEDING)
            )
            SELECT array_agg(ctid), bool_or(key IS NOT NULL), bool_or(is_spent), bool_or(is_suspect), sum(size)
            INTO rows, keyed, spent, has_suspect, bytes FROM counted WHERE bytes_before < budget AND suspects <= 1;
            EXIT WHEN rows IS NULL;
            IF has_suspect THEN
                CONTINUE WHEN relay.note_lapses(rows);
            END IF;
            IF spent THEN
                UPDATE relay.outbox SET stage = 'dead', due_at = NULL, lease_token = NULL, lease_expires_at = NULL,
                    last_error = CASE WHEN lease_token IS NULL THEN last_error ELSE 'the lease ran out' END
                WHERE ctid = ANY (rows) AND relay.is_spent(attempts, excused, q.max_attempts);
                PERFORM relay.unpark(queue, since, max_messages);
            END IF;
            IF keyed THEN
                PERFORM relay.park(rows), set_config('lock_timeout', '10ms', true);
            END IF;
            -- A row that was just parked or set aside has moved, so its old address finds nothing.
            WITH taken AS (
                UPDATE relay.outbox o SET
                    attempts = o.attempts + 1, lease_token = gen_random_uuid(), lease_expires_at = moment + lease,
                    due_at = moment + lease + relay.backoff(o.attempts + 1, q.retry_initial, q.retry_max),
                    last_error = CASE WHEN o.lease_token IS NULL THEN o.last_error ELSE 'the lease ran out' END
                WHERE o.ctid = ANY (rows)
                RETURNING o.seq, (o.id, o.queue, o.key, o.payload, o.payload_bytes, o.tombstone, o.headers, o.deliver_at,
                                  o.created_at, o.attempts, o.lease_token, o.lease_expires_at,
                                  o.key_bytes)::relay.received AS message
            )
            SELECT leased || array_agg(message ORDER BY seq) INTO leased FROM taken;
            budget := budget - bytes;
            takes_suspect := takes_suspect AND NOT has_suspect;
            IF keyed THEN
                PERFORM set_config('lock_timeout', '0', true);
            END IF;
        EXCEPTION WHEN unique_violation OR lock_not_available THEN
            IF step = 1 THEN
                contested := contested || rows;
            END IF;
            step := 1;
        END;
        EXIT WHEN cardinality(leased) >= max_messages;
    END LOOP;

    IF (clock_timestamp() - floor.at BETWEEN '0' AND CASE cardinality(leased) WHEN 0 THEN '2 s' ELSE interval '50 ms' END)
       IS NOT TRUE THEN
        PERFORM relay.raise_floor(queue, floor);
    END IF;
    IF NOT relay.is_utf8() THEN
        leased := relay.give_back_unreadable(leased);
    END IF;
    RETURN QUERY SELECT * FROM unnest(leased);
END $$;

CREATE OR REPLACE FUNCTION relay.receive(queue text, max_messages integer DEFAULT 1, lease interval DEFAULT NULL)
RETURNS SETOF relay.received LANGUAGE plpgsql AS $$
DECLARE
    no_budget CONSTANT bigint := 2 ^ 62;
BEGIN
    RETURN QUERY SELECT * FROM relay.lease(queue, max_messages, lease, no_budget, is_for_handlers => false, takes_suspect => true);
END $$;
