-- These run on any of the supported drivers, so they take and return only text, numbers and bytes.

-- name: send_many
-- Each parameter is a column. Names and keys may hold anything, so they come as JSON arrays. The rest are joined
-- by a control character, which saves escaping them and reading that back.
INSERT INTO relay.outbox (id, queue, key, payload, payload_bytes, tombstone, headers, deliver_at)
SELECT id::uuid, queue, key, payload::json, payload_bytes::bytea, tombstone IS NOT NULL, headers::jsonb,
       coalesce(deliver_at::timestamptz, statement_timestamp() + make_interval(secs => delay::float8))
FROM (
    SELECT json_array_elements_text(%(queue)s::text::json) AS queue,
           json_array_elements_text(%(key)s::text::json) AS key,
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

-- name: sent
SELECT id::text, queue, key, coalesce(convert_to(payload::text, 'UTF8'), payload_bytes), headers::text, attempts
FROM (
    SELECT id, queue, key, payload, payload_bytes, headers, attempts, seq FROM relay.outbox
    UNION ALL SELECT id, queue, key, payload, payload_bytes, headers, attempts, seq FROM relay.archived
) everything
WHERE queue = coalesce(%(queue)s::text, queue) ORDER BY seq

-- name: scheduled
SELECT seq FROM relay.outbox WHERE queue = %(queue)s::text AND stage = 'scheduled' ORDER BY due_at, seq

-- name: make_due
UPDATE relay.outbox SET deliver_at = NULL WHERE queue = %(queue)s::text AND stage = 'scheduled' AND seq = %(seq)s

-- name: read_committed
SET TRANSACTION ISOLATION LEVEL READ COMMITTED

-- name: receive
-- A lease that a crash forgets is only a lease that ran out early, so its commit need not wait for the disk.
SELECT id::text, queue, key, coalesce(convert_to(payload::text, 'UTF8'), payload_bytes), headers::text, attempts,
       lease_token::text, date_part('epoch', lease_expires_at - statement_timestamp())
FROM set_config('synchronous_commit', 'off', true) lazy, relay.receive(%(queue)s::text, %(most)s::integer)

-- name: wait_for_sends
SELECT relay.last_seq() FROM relay.wait(%(last_seq)s::bigint, %(quiet)s::float8, %(timeout)s::float8)

-- name: ack
SELECT pg_current_xact_id()::text, '' FROM relay.ack(%(tokens)s::text::uuid[])

-- name: renew
SELECT relay.renew(%(token)s::text::uuid) IS NULL

-- name: nack
SELECT relay.nack(%(token)s::text::uuid, error => %(error)s::text) IS NULL

-- name: claim
SELECT pg_current_xact_id()::text, relay.claim(%(events)s::text::jsonb, make_interval(secs => %(keep)s::float8))

-- name: give_way
-- A transaction that serves several messages takes locks in an order that no handler chose, so it must never
-- wait long enough to make another transaction the victim of a deadlock.
SELECT set_config('lock_timeout', '100ms', true)

-- name: transaction_id
SELECT pg_current_xact_id_if_assigned()::text
