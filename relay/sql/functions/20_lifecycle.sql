-- Scheduling, backoff, pauses and history: what relays and pull queues share.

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

-- ROW() would expand a payload that is stored outside its row, only for history to compress it again.
-- Assigning to a field copies it as it is.
CREATE OR REPLACE FUNCTION relay.with_payload(INOUT message relay.delivered, payload json, payload_bytes bytea)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    message.payload := payload;
    message.payload_bytes := payload_bytes;
END $$;

-- Moves delivered messages of one queue into history, and returns how many. Even when none are kept, a
-- count stays for a minute: it gives the rate in status, and tells other relays that the queue is in use.
CREATE OR REPLACE FUNCTION relay.archive(queue text, rows tid[], keep interval) RETURNS integer
LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    kept boolean := keep > interval '0';
    total integer;
BEGIN
    WITH gone AS (
        DELETE FROM relay.outbox WHERE ctid = ANY (rows)
        RETURNING seq, CASE
            WHEN NOT kept THEN NULL
            WHEN size < 8000 THEN
                (seq, created_at, deliver_at, id, attempts, key, headers, payload, payload_bytes, last_error)::relay.delivered
            ELSE relay.with_payload(
                (seq, created_at, deliver_at, id, attempts, key, headers, NULL, NULL, last_error), payload, payload_bytes)
        END AS message
    )
    INSERT INTO relay.history (delivered_at, expires_at, first_seq, last_seq, count, queue, messages)
    SELECT moment, moment + CASE WHEN kept THEN keep ELSE '1 minute' END, min(seq), max(seq), count(*),
           archive.queue, array_agg(message) FILTER (WHERE kept)
    FROM gone HAVING count(*) > 0
    RETURNING count INTO total;
    RETURN coalesce(total, 0);
END $$;

-- Removes a bounded share of expired history and first_seen records; true if there may be more.
-- Skips locked rows. Plan: history_expiry and seen_expiry.
CREATE OR REPLACE FUNCTION relay.prune() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    batch record;
    rows tid[] := '{}';
    work integer := 0;
    forgotten integer;
BEGIN
    FOR batch IN
        SELECT ctid, pg_column_size(messages) AS bytes FROM relay.history WHERE expires_at < moment
        ORDER BY expires_at FOR UPDATE SKIP LOCKED
    LOOP
        rows := rows || batch.ctid;
        work := work + 1 + coalesce(batch.bytes, 0) / 2000;  -- a large value is stored as rows of 2,000 bytes
        EXIT WHEN work >= 5000;
    END LOOP;
    DELETE FROM relay.history WHERE ctid = ANY (rows);
    DELETE FROM relay.seen WHERE ctid = ANY (ARRAY(
        SELECT ctid FROM relay.seen WHERE expires_at < moment ORDER BY expires_at LIMIT 5000 FOR UPDATE SKIP LOCKED));
    GET DIAGNOSTICS forgotten = ROW_COUNT;
    RETURN work >= 5000 OR forgotten = 5000;
END $$;

CREATE OR REPLACE VIEW relay.waiting AS
SELECT o.id, o.queue, o.key, o.payload, o.payload_bytes, o.tombstone, o.headers,
       CASE
           WHEN o.stage = 'dead' THEN 'dead'
           WHEN o.stage = 'scheduled' AND o.due_at > statement_timestamp() THEN 'scheduled'
           WHEN o.lease_expires_at > statement_timestamp() THEN 'leased'
           WHEN o.attempts > 0 THEN 'retrying'
           WHEN head.attempts > 0 OR outage.last_error IS NOT NULL THEN 'blocked'
           ELSE 'ready'
       END AS state,
       o.attempts, coalesce(o.last_error, head.last_error, outage.last_error) AS last_error, o.created_at, o.deliver_at,
       CASE WHEN o.attempts > 0 THEN o.due_at END AS retry_at, NULL::timestamptz AS delivered_at, o.seq,
       o.stage, o.due_at
FROM relay.outbox o
LEFT JOIN LATERAL (
    SELECT h.attempts, h.last_error FROM relay.outbox h
    WHERE o.stage IN ('push', 'pull') AND h.queue = o.queue AND h.key = o.key AND h.stage = o.stage
      AND (h.stage <> 'push' OR h.due_at IS NOT NULL)
    ORDER BY relay.turn(h.stage, h.attempts, h.seq) LIMIT 1
) head ON true
LEFT JOIN (
    SELECT DISTINCT ON (queue) queue, last_error FROM relay.outbox
    WHERE fault = 'topic' AND due_at IS NOT NULL ORDER BY queue, due_at DESC
) outage ON outage.queue = o.queue AND o.stage = 'push';

CREATE OR REPLACE VIEW relay.archived AS
SELECT m.id, h.queue, m.key COLLATE "C", m.payload, m.payload_bytes,
       m.payload IS NULL AND m.payload_bytes IS NULL AS tombstone, m.headers, 'delivered' AS state, m.attempts,
       m.last_error, m.created_at, m.deliver_at, NULL::timestamptz AS retry_at, h.delivered_at, m.seq, h.first_seq
FROM relay.history h, unnest(h.messages) m;

CREATE OR REPLACE VIEW relay.messages AS
SELECT id, queue, key, payload::jsonb AS payload, payload_bytes, tombstone, headers, state, attempts, last_error,
       created_at, deliver_at, retry_at, delivered_at, seq
FROM relay.waiting
UNION ALL
SELECT id, queue, key, payload::jsonb, payload_bytes, tombstone, headers, state, attempts, last_error,
       created_at, deliver_at, retry_at, delivered_at, seq
FROM relay.archived;
