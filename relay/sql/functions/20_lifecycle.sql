-- Scheduling, backoff and pauses: what relays and pull queues share.

-- Doubles with each attempt up to the maximum, less a random share of up to a quarter.
CREATE OR REPLACE FUNCTION relay.backoff(attempts integer, initial interval, maximum interval) RETURNS interval
LANGUAGE sql RETURN make_interval(secs => (1 - random() / 4)
    * least(date_part('epoch', maximum), date_part('epoch', initial) * 2 ^ least(attempts - 1, 60)));

-- A glob has two wildcards, * and ?.
CREATE OR REPLACE FUNCTION relay.matches(name text, glob text) RETURNS boolean LANGUAGE sql IMMUTABLE
RETURN name LIKE translate(replace(replace(replace(glob, '!', '!!'), '%', '!%'), '_', '!_'), '*?', '%_') ESCAPE '!';

CREATE OR REPLACE FUNCTION relay.is_paused(queue text) RETURNS boolean LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN EXISTS (SELECT FROM relay.pauses WHERE relay.matches(queue, pattern));
END $$;

-- The id that the next transaction to write will get. A snapshot's xmax can be lower than that.
CREATE OR REPLACE FUNCTION relay.next_xid() RETURNS bigint LANGUAGE sql
RETURN pg_snapshot_xmax(pg_current_snapshot())::text::bigint + age(pg_snapshot_xmax(pg_current_snapshot())::xid);

-- Puts due messages at the back of their queue, in order of time, and returns how many.
-- Skips locked rows. An advisory lock for each of the queue's `buckets` of keys, never waited for, keeps two
-- callers from swapping the messages of a key. Plan: outbox_due.
CREATE OR REPLACE FUNCTION relay.promote(queue text, most integer, buckets integer DEFAULT 1,
                                         since timestamptz DEFAULT '-infinity')
RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    due record;
    busy integer[] := '{}';
    promoted integer := 0;
BEGIN
    FOR due IN
        SELECT o.ctid, hashtext(o.key) & (buckets - 1) AS bucket FROM relay.outbox o
        WHERE o.queue = promote.queue AND o.stage = 'scheduled' AND o.due_at BETWEEN since AND moment
        ORDER BY o.due_at, o.seq LIMIT most + 10000
    LOOP
        IF due.bucket = ANY (busy) THEN
            CONTINUE;
        ELSIF NOT pg_try_advisory_xact_lock(hashtext('relay.promote ' || queue), due.bucket) THEN
            busy := busy || due.bucket;
            CONTINUE;
        END IF;
        UPDATE relay.outbox SET seq = NULL
        WHERE ctid = (SELECT ctid FROM relay.outbox WHERE ctid = due.ctid FOR UPDATE SKIP LOCKED);
        promoted := promoted + FOUND::integer;
        EXIT WHEN promoted >= most;
    END LOOP;
    RETURN promoted;
END $$;
