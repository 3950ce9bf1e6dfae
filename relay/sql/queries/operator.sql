-- name: status
SELECT relay.status()

-- name: find
SELECT id, relay.legible(queue), relay.shown_key(key, key_bytes), state, attempts, last_error, created_at, deliver_at, retry_at,
       delivered_at, tombstone, relay.legible(headers::text)::jsonb, relay.legible(payload::text), payload_bytes,
       traceback
FROM relay.find(%(selection)s, %(most)s)

-- name: act
SELECT progress, count FROM relay.act(%(action)s, %(selection)s, %(target)s, %(dry_run)s, %(progress)s)

-- name: ago
SELECT clock_timestamp() - %(span)s

-- name: pause
SELECT relay.pause(%(queue)s)

-- name: resume
SELECT * FROM relay.resume(%(queue)s)

-- name: missing_rights
SELECT current_user, array_agg(proname::text ORDER BY proname) FILTER (WHERE NOT has_function_privilege(oid, 'EXECUTE'))
FROM pg_proc WHERE pronamespace = 'relay'::regnamespace AND proname IN ('fetch', 'record_deliveries', 'renew_member')

-- name: recent_queues
SELECT relay.recent_queues()

-- name: history_ends
SELECT * FROM relay.history_ends(%(selection)s)

-- name: lacks_tombstone
SELECT relay.lacks_tombstone(%(selection)s)

-- name: send_tombstone
SELECT relay.send(%(queue)s, key => %(key)s::text, key_bytes => %(key_bytes)s::bytea, tombstone => true)

-- name: undelivered_of
SELECT * FROM relay.undelivered_of(%(selection)s, %(sent_by)s)

-- name: erase_traces
SELECT * FROM relay.erase_traces(%(key)s, %(version_keys)s::text[], %(scopes)s::text)

-- name: take_back
SELECT relay.take_back(%(id)s)

-- name: skip
SELECT relay.skip(%(scope)s, %(partition)s, %(offset)s)

-- name: is_skip_waiting
SELECT relay.is_skip_waiting(%(scope)s, %(partition)s, %(offset)s, %(withdraws)s)

-- name: forget_ids
SELECT * FROM relay.forget_ids(%(scope)s, %(id)s::text, %(since)s::timestamptz, %(until)s, %(dry_run)s, %(reached)s::text)

-- name: reopen_versions
SELECT relay.reopen_versions(%(scope)s, %(reached)s::text)

-- name: copies_elsewhere
SELECT relay.copies_elsewhere(%(selection)s)

-- name: adopt_table
SELECT relay.adopt_table(
    %(table)s::regclass, %(queue)s::text, %(payload)s::text, %(key)s::text, %(id)s::text, %(headers)s::text,
    %(header_columns)s::jsonb, %(key_converter)s::text, %(value_converter)s::text, %(schemas_enable)s::boolean,
    %(preset)s::text, %(pending)s::text, %(order_by)s::text[])

-- name: unadopt_table
SELECT relay.unadopt_table(%(table)s::regclass)

-- name: identity
SELECT extract(epoch FROM pg_postmaster_start_time()), current_database()
