-- These run on any of the supported drivers, so they take and return only text, numbers and bytes.

-- name: send_many
-- Each parameter is a column. Names and keys may hold anything, so they come as JSON arrays. The rest are joined
-- by a control character, which saves escaping them and reading that back.
INSERT INTO relay.outbox (id, queue, key, key_bytes, payload, payload_bytes, tombstone, headers, deliver_at)
SELECT id::uuid, queue, key, key_bytes::bytea, payload::json, payload_bytes::bytea, tombstone IS NOT NULL, headers::jsonb,
       coalesce(deliver_at::timestamptz, statement_timestamp() + make_interval(secs => delay::float8))
FROM (
    SELECT json_array_elements_text(%(queue)s::text::json) AS queue,
           json_array_elements_text(%(key)s::text::json) AS key,
           unnest(string_to_array(%(key_bytes)s::text, chr(30), '-')) AS key_bytes,
           unnest(string_to_array(%(id)s::text, chr(30), '-')) AS id,
           unnest(string_to_array(%(payload)s::text, chr(30), '-')) AS payload,
           unnest(string_to_array(%(payload_bytes)s::text, chr(30), '-')) AS payload_bytes,
           unnest(string_to_array(%(tombstone)s::text, chr(30), '-')) AS tombstone,
           unnest(string_to_array(%(headers)s::text, chr(30), '-')) AS headers,
           unnest(string_to_array(%(deliver_at)s::text, chr(30), '-')) AS deliver_at,
           unnest(string_to_array(%(delay)s::text, chr(30), '-')) AS delay
) given

-- name: cancel
SELECT relay.cancel(%(id)s::text::uuid, %(queue)s::text, %(key)s::text)

-- name: cancel_by_bytes
SELECT relay.cancel(id => %(id)s::text::uuid, queue => %(queue)s::text, key_bytes => %(key_bytes)s::bytea)

-- name: sent
SELECT id::text, queue, key, coalesce(convert_to(payload::text, 'UTF8'), payload_bytes), headers::text, attempts, key_bytes
FROM (
    SELECT id, queue, key, payload, payload_bytes, headers, attempts, key_bytes, seq FROM relay.outbox
    UNION ALL SELECT id, queue, key, payload, payload_bytes, headers, attempts, key_bytes, seq FROM relay.archived
) everything
WHERE queue = coalesce(%(queue)s::text, queue) ORDER BY seq

-- name: make_due
SELECT relay.make_due(%(queue)s::text)

-- name: create_queue
SELECT relay.create_queue(%(queue)s::text) IS NULL

-- name: clear_for_a_test
DO $$ BEGIN
    DELETE FROM relay.receipts;
    DELETE FROM relay.outbox;
    DELETE FROM relay.history;
    DELETE FROM relay.wakeups;
    DELETE FROM relay.floors;
    DELETE FROM relay.pauses;
    DELETE FROM relay.seen;
    DELETE FROM relay.versions;
    DELETE FROM relay.starts;
END $$
