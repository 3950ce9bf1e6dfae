-- History: delivered messages, a batch to a row, for queries and replay.

-- ROW() would expand a payload that is stored outside its row, only for history to compress it again.
-- Assigning to a field copies it as it is.
CREATE OR REPLACE FUNCTION relay.with_payload(INOUT message relay.delivered, payload json, payload_bytes bytea)
LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    message.payload := payload;
    message.payload_bytes := payload_bytes;
END $$;

-- A history row is named by a number at or below those of its messages. The lowest of these is taken already if that
-- message was copied back into the outbox and delivered again. Plan: the primary key.
CREATE OR REPLACE FUNCTION relay.free_first_seq(queue text, lowest bigint) RETURNS bigint LANGUAGE plpgsql AS $$
DECLARE
    step bigint := 1;
BEGIN
    WHILE EXISTS (SELECT FROM relay.history h WHERE h.queue = free_first_seq.queue AND h.first_seq = lowest) LOOP
        lowest := lowest - step;
        step := 2 * step;
    END LOOP;
    RETURN lowest;
END $$;

-- Moves rows of one queue into history. The messages numbered `stuck`, whose rows another transaction has locked,
-- are only copied. Even when none are kept, a count stays for a minute, for the rate in status.
CREATE OR REPLACE FUNCTION relay.archive(
    queue text, rows tid[], keep interval, delivered_at timestamptz DEFAULT clock_timestamp(), stuck bigint[] DEFAULT '{}'
) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    is_kept boolean := keep > interval '0';
BEGIN
    WITH gone AS (DELETE FROM relay.outbox WHERE ctid = ANY (rows))
    INSERT INTO relay.history (delivered_at, expires_at, first_seq, last_seq, count, queue, messages)
    SELECT archive.delivered_at, archive.delivered_at + CASE WHEN is_kept THEN keep ELSE '1 minute' END,
           relay.free_first_seq(archive.queue, min(seq)), max(seq), count(*), archive.queue,
           array_agg(CASE WHEN size < 8000
               THEN (seq, created_at, deliver_at, id, attempts, key, headers, payload, payload_bytes, last_error, version,
                     key_bytes)::relay.delivered
               ELSE relay.with_payload(
                   (seq, created_at, deliver_at, id, attempts, key, headers, NULL, NULL, last_error, version, key_bytes),
                   payload, payload_bytes)
           END) FILTER (WHERE is_kept)
    FROM relay.outbox
    WHERE ctid = ANY (rows || ARRAY(
        SELECT (SELECT o.ctid FROM relay.outbox o WHERE o.queue = archive.queue AND o.stage = 'push' AND o.seq = number)
        FROM unnest(stuck) number))
    HAVING count(*) > 0;
END $$;

-- Removes a bounded share of expired history and first_seen records; true if there may be more. Senders and receivers
-- call it in their own transactions, so it passes by a locked row or table. Plan: history_expiry and seen_expiry.
CREATE OR REPLACE FUNCTION relay.prune() RETURNS boolean LANGUAGE plpgsql AS $$
DECLARE
    moment timestamptz := clock_timestamp();
    most CONSTANT integer := 5000;
    batch record;
    rows tid[] := '{}';
    work integer := 0;
    forgotten integer := 0;
BEGIN
    BEGIN
        FOR batch IN
            SELECT ctid, pg_column_size(messages) AS bytes FROM relay.history WHERE expires_at < moment
            ORDER BY expires_at FOR UPDATE SKIP LOCKED
        LOOP
            rows := rows || batch.ctid;
            work := work + 1 + coalesce(batch.bytes, 0) / 2000;  -- a large value is stored as rows of 2,000 bytes
            EXIT WHEN work >= most;
        END LOOP;
        WITH gone AS (DELETE FROM relay.history WHERE ctid = ANY (rows) RETURNING queue, delivered_at, last_seq)
        INSERT INTO relay.pruned AS p SELECT queue, max(delivered_at), max(last_seq) FROM gone GROUP BY queue
        ON CONFLICT (queue) DO UPDATE
        SET delivered_at = greatest(p.delivered_at, excluded.delivered_at), last_seq = greatest(p.last_seq, excluded.last_seq);
    EXCEPTION WHEN lock_not_available THEN
        work := 0;
    END;
    BEGIN
        DELETE FROM relay.seen WHERE ctid = ANY (ARRAY(
            SELECT ctid FROM relay.seen WHERE expires_at < moment ORDER BY expires_at LIMIT most FOR UPDATE SKIP LOCKED));
        GET DIAGNOSTICS forgotten = ROW_COUNT;
    EXCEPTION WHEN lock_not_available THEN
        forgotten := 0;
    END;
    RETURN work >= most OR forgotten = most;
END $$;

-- Deliveries that history no longer holds, or never kept. The queue '' stands for all. Plan: history_expiry, for the rows
-- that are only a count.
CREATE OR REPLACE VIEW relay.forgotten AS
SELECT queue, max(delivered_at) AS delivered_at, max(last_seq) AS last_seq FROM (
    SELECT queue, delivered_at, last_seq FROM relay.pruned
    UNION ALL
    SELECT queue, delivered_at, last_seq FROM relay.history
    WHERE expires_at < statement_timestamp() + interval '1 minute' AND messages IS NULL
    UNION ALL
    SELECT queue, delivered_at, last_seq FROM relay.receipts WHERE keep = '0') gone
GROUP BY queue;

-- Where the history of each of the selection's queues ends, the latest first. The queue is null if it is all of them.
CREATE OR REPLACE FUNCTION relay.history_ends(selection jsonb) RETURNS TABLE (queue text, delivered_at timestamptz)
LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY SELECT nullif(f.queue, ''), f.delivered_at FROM relay.forgotten f
    WHERE f.queue = '' OR relay.matches(f.queue, coalesce(selection ->> 'queue', '*')) ORDER BY f.delivered_at DESC;
END $$;
