-- A message is in one of three places: waiting in the outbox, still there under a receipt, or archived in history.
-- Whoever reads a view needs the right to run the functions in it, so these call none but relay.turn().

-- The receipts, as their index receipts_numbers has them.
CREATE OR REPLACE VIEW relay.indexed_receipts AS
SELECT int8range(hashtext(queue), hashtext(queue), '[]') AS queue_hash, queue, seqs FROM relay.receipts;

-- The outbox, less what is under a receipt. Plan: receipts_numbers for each row; `|| ''` rules out the primary key.
CREATE OR REPLACE VIEW relay.undelivered AS
SELECT o.ctid AS address, o.* FROM relay.outbox o
WHERE o.stage <> 'push' OR NOT EXISTS (
    SELECT FROM relay.indexed_receipts r
    WHERE r.queue_hash @> hashtext(o.queue)::bigint AND r.seqs @> o.seq AND r.queue || '' = o.queue);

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
       o.stage, o.due_at, o.version, o.traceback, o.key_bytes
FROM relay.undelivered o
LEFT JOIN LATERAL (
    SELECT h.attempts, h.last_error FROM relay.undelivered h
    WHERE o.stage IN ('push', 'pull') AND h.queue = o.queue AND h.key = o.key AND h.stage = o.stage
      AND (h.stage <> 'push' OR h.due_at IS NOT NULL)
    ORDER BY relay.turn(h.stage, h.attempts, h.seq) LIMIT 1
) head ON true
LEFT JOIN (
    SELECT DISTINCT ON (queue) queue, last_error FROM relay.undelivered
    WHERE stage = 'push' AND fault = 'topic' AND due_at IS NOT NULL ORDER BY queue, due_at DESC
) outage ON outage.queue = o.queue AND o.stage = 'push';

CREATE OR REPLACE VIEW relay.archived AS
SELECT m.id, h.queue, m.key COLLATE "C", m.payload, m.payload_bytes,
       m.payload IS NULL AND m.payload_bytes IS NULL AS tombstone, m.headers, 'delivered' AS state, m.attempts,
       m.last_error, m.created_at, m.deliver_at, NULL::timestamptz AS retry_at, h.delivered_at, m.seq, h.first_seq,
       h.last_seq, m.version, NULL::text AS traceback, m.key_bytes
FROM relay.history h, unnest(h.messages) m;

-- The rows under each receipt. Plan: one range of the outbox's primary key for each.
CREATE OR REPLACE VIEW relay.receipted AS
SELECT o.id, r.queue, o.key, o.payload, o.payload_bytes, o.tombstone, o.headers, 'delivered' AS state, o.attempts,
       o.last_error, o.created_at, o.deliver_at, NULL::timestamptz AS retry_at, r.delivered_at, o.seq, o.address,
       r.is_in_history, r.keep > interval '0' AND NOT r.is_in_history AS is_shown, o.version, NULL::text AS traceback,
       o.key_bytes
FROM relay.receipts r, LATERAL (
    SELECT ctid AS address, * FROM relay.outbox
    WHERE queue = r.queue AND stage = 'push' AND seq BETWEEN r.first_seq AND r.last_seq AND seq <@ r.seqs
    OFFSET 0) o;

CREATE OR REPLACE VIEW relay.messages AS
SELECT id, queue, key, payload::jsonb AS payload, payload_bytes, tombstone, headers, state, attempts, last_error,
       created_at, deliver_at, retry_at, delivered_at, seq, coalesce(version, seq) AS version, traceback, key_bytes
FROM relay.waiting
UNION ALL
SELECT id, queue, key, payload::jsonb, payload_bytes, tombstone, headers, state, attempts, last_error,
       created_at, deliver_at, retry_at, delivered_at, seq, coalesce(version, seq) AS version, traceback, key_bytes
FROM relay.receipted WHERE is_shown
UNION ALL
SELECT id, queue, key, payload::jsonb, payload_bytes, tombstone, headers, state, attempts, last_error,
       created_at, deliver_at, retry_at, delivered_at, seq, coalesce(version, seq) AS version, traceback, key_bytes
FROM relay.archived;
