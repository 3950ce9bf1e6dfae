-- name: add_member
SELECT relay.add_member(%(me)s, %(name)s, %(routes)s::text[], %(lease)s) IS NULL

-- name: renew_member
SELECT id, routes, is_able FROM relay.renew_member(
    %(me)s, %(version)s, %(lease)s, %(reaches_kafka)s, %(is_able)s, %(troubles)s)

-- name: leave
SELECT relay.leave(%(me)s) IS NULL

-- name: claim_lanes
SELECT * FROM relay.claim_lanes(%(me)s, %(queues)s::text[], %(wanted)s::bigint[], %(busy)s::bigint[])

-- name: used_queues
SELECT relay.used_queues(%(after)s, %(most)s)

-- name: note_destinations
SELECT relay.note_destinations(%(destinations)s::jsonb) IS NULL

-- name: mend_numbering
SELECT relay.mend_numbering()

-- name: discover
SELECT relay.discover(%(known)s::text[], %(most)s)

-- name: promote
SELECT relay.promote_all(%(queues)s::text[])

-- name: last_seq
SELECT relay.last_seq()

-- name: remaining
SELECT * FROM relay.remaining(%(queues)s::text[], %(last)s)

-- name: select_fetched
-- Goes in front of the three below. A payload is expanded only here, on its way out, so no function holds a copy of it.
SELECT seq, coalesce(key_bytes, textsend(key)), coalesce(json_send(payload), payload_bytes), textsend(id::text),
       textsend(headers::text), size, date_part('epoch', created_at), version, flags, summary
FROM

-- name: wait_and_fetch
{select_fetched} relay.wait_and_fetch(
    %(quiet)s, %(timeout)s,
    %(me)s, %(queues)s::text[], %(cursors)s::bigint[], %(lanes)s::bigint[], %(held)s::jsonb, %(most)s, %(budget)s,
    %(last_snapshot)s, %(open_xids)s, %(bounds)s, %(young_bound)s)

-- name: fetch
{select_fetched} relay.fetch(
    %(me)s, %(queues)s::text[], %(cursors)s::bigint[], %(lanes)s::bigint[], %(held)s::jsonb, %(most)s, %(budget)s,
    %(last_snapshot)s, %(open_xids)s, %(bounds)s, %(young_bound)s)

-- name: review
{select_fetched} relay.review(%(queues)s::text[], %(lanes)s::bigint[], %(most)s, %(budget)s)

-- name: cleared
SELECT relay.cleared(%(queues)s::text[], %(seqs)s::bigint[])

-- name: record_deliveries
SELECT relay.record_deliveries(
    %(me)s, %(queues)s::text[], %(seqs)s::int8multirange[], %(counts)s::integer[], %(keep_seconds)s::float8[],
    %(ids)s::text[], %(tokens)s::bigint[])

-- name: record_failures
SELECT * FROM relay.record_failures(
    %(me)s, %(queues)s::text[], %(seqs)s::bigint[], %(faults)s::text[]::relay.fault[], %(causes)s::text[],
    %(errors)s::text[], %(initial)s, %(maximum)s, %(max_attempts)s)

-- name: claim_transactional_id
SELECT * FROM relay.claim_transactional_id(%(me)s, %(claim)s, %(cluster)s, %(prefix)s, %(old)s::text)

-- name: write_pending
SELECT relay.write_pending(
    %(me)s, %(id)s, %(group)s, %(topics)s::text[], %(token)s,
    %(queues)s::text[], %(seqs)s::int8multirange[], %(counts)s::integer[], %(keep_seconds)s::float8[], %(is_of_log)s)

-- name: drop_pending
SELECT relay.drop_pending(%(me)s, %(id)s, %(token)s) IS NULL

-- name: doubts
SELECT * FROM relay.doubts(%(queues)s::text[])

-- name: resolve_doubt
SELECT relay.resolve_doubt(%(id)s, %(token)s, %(is_committed)s)

-- name: archive_receipts
SELECT * FROM relay.archive_receipts(%(after)s::timestamptz, %(age)s)

-- name: prune
SELECT relay.prune()

-- name: backlog
SELECT queue, state, count, oldest_due_age FROM relay.backlog()

-- name: make_room
-- Once it has freed a block this large, glibc keeps twice as much for reuse. Otherwise the backend hands each page's
-- memory back to the kernel and faults it in again, which is a seventh of its work.
SELECT length(repeat('x', 16000000))
