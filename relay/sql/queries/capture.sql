-- name: is_captured
SELECT relay.is_captured(%(table)s::regclass, %(queue)s, %(columns)s::text[], %(envelope)s, %(via)s)

-- name: check_capture
SELECT relay.check_capture(%(table)s::regclass, %(queue)s, %(columns)s::text[], %(via)s)

-- name: begin_capture
SELECT relay.begin_capture(%(table)s::regclass, %(queue)s, %(columns)s::text[], %(envelope)s, %(via)s)

-- name: end_captures
SELECT c.queue, relay.end_capture(c) FROM relay.captures_of(%(table)s::regclass, %(queue)s::text) c

-- name: is_from_log
SELECT relay.is_from_log(%(table)s::regclass, %(queue)s::text)

-- name: stop_writers
-- Writers queue behind it, so it and every later lock of the transaction give way soon. So does a command that is suspended.
SELECT relay.stop_writers(%(table)s::regclass) FROM set_config('lock_timeout', '500ms', true) waiting,
     set_config('idle_in_transaction_session_timeout', '4s', true) idling

-- name: old_captures
SELECT source::text, queue FROM relay.captures WHERE key_size IS NULL

-- name: renew_capture
SELECT relay.renew_capture(c) FROM relay.captures_of(%(table)s::regclass, %(queue)s::text) c

-- name: lock_captures
SELECT pg_advisory_xact_lock(hashtext('relay.captures'), 0) FROM set_config('idle_in_transaction_session_timeout', '0', true)

-- name: backfill
SELECT * FROM relay.backfill(%(table)s::regclass, %(rows)s, %(restart)s, %(queue)s::text)

-- name: rows_to_backfill
SELECT sum(relay.estimate_rows(source))::bigint FROM relay.captures
WHERE source = %(table)s::regclass AND queue = coalesce(%(queue)s::text, queue)

-- name: check_log_access
SELECT relay.check_log_access(current_user)

-- name: slot_figures
SELECT relay.slot_figures()

-- name: has_log_captures
SELECT EXISTS (SELECT FROM relay.captures WHERE via = 'log')

-- name: stop_stream
SELECT relay.stop_stream()

-- name: drop_slot
SELECT pg_drop_replication_slot(%(slot)s)

-- name: forget_slot
SELECT relay.forget_slot()

-- name: plan_slot
SELECT relay.plan_slot()

-- name: create_slot
SELECT relay.create_slot()

-- name: mark_log
SELECT relay.mark_log()::text

-- name: has_read_log
SELECT relay.has_read_log(%(mark)s::pg_lsn)

-- name: claim_stream
SELECT * FROM relay.claim_stream(%(me)s)

-- name: release_stream
SELECT relay.release_stream(%(me)s, %(ids)s::text[]) IS NULL

-- name: log_captures
SELECT * FROM relay.log_captures(%(me)s, %(after)s::text::xid, %(types)s::oid[])

-- name: note_layout
SELECT relay.note_layout(%(capture)s, %(layout)s::jsonb)

-- name: note_gap
SELECT relay.note_gap(%(capture)s, %(gap)s) IS NULL

-- name: open_for_changes
SELECT relay.open_for_changes(%(me)s, %(queue)s)

-- name: advance_stream
SELECT relay.advance_stream(
    %(me)s, %(lsn)s::numeric, %(counted)s, %(handled)s, %(changes)s::jsonb, %(payloads)s, %(published)s::jsonb,
    %(ids)s::text[], %(tokens)s::bigint[])

-- name: prepare_to_stream
-- Values come as text, which must be the same as a trigger's. The server ends a stream whose reader has gone silent.
SELECT pg_catalog.set_config(name, value, false) FROM (VALUES
    ('timezone', 'UTC'), ('datestyle', 'ISO'), ('intervalstyle', 'iso_8601'), ('extra_float_digits', '1'),
    ('bytea_output', 'hex'), ('search_path', 'pg_catalog'), ('wal_sender_timeout', %(timeout)s)) settings (name, value)
