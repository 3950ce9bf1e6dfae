-- name: discover
SELECT relay.discover(%(known)s::text[], %(joining)s, %(recent)s)

-- name: heartbeat
SELECT * FROM relay.heartbeat(
    %(me)s, %(name)s, %(routes)s::text[], %(lease)s, %(reaches_kafka)s, %(queues)s::text[], %(busy)s::bigint[])

-- name: leave
SELECT relay.leave(%(me)s) IS NULL

-- name: promote
SELECT relay.promote_all(%(queues)s::text[])

-- name: prune
SELECT relay.prune()

-- name: last_seq
SELECT relay.last_seq()

-- name: remaining
SELECT * FROM relay.remaining(%(queues)s::text[], %(last)s)

-- name: wait_and_fetch
SELECT * FROM relay.wait_and_fetch(
    %(quiet)s, %(timeout)s,
    %(me)s, %(queues)s::text[], %(cursors)s::bigint[], %(lanes)s::bigint[], %(limits)s::integer[],
    %(held_queues)s::text[], %(held_keys)s::text[], %(most)s, %(budget)s, %(seen)s, %(xids)s, %(floors)s, %(beyond)s)

-- name: fetch
SELECT * FROM relay.fetch(
    %(me)s, %(queues)s::text[], %(cursors)s::bigint[], %(lanes)s::bigint[], %(limits)s::integer[],
    %(held_queues)s::text[], %(held_keys)s::text[], %(most)s, %(budget)s, %(seen)s, %(xids)s, %(floors)s, %(beyond)s)

-- name: fetch_retries
SELECT * FROM relay.fetch_retries(%(queues)s::text[], %(lanes)s::bigint[], %(most)s, %(budget)s)

-- name: cleared
SELECT relay.cleared(%(queues)s::text[], %(seqs)s::bigint[])

-- name: settle
SELECT relay.settle(%(me)s, %(queue)s, %(seqs)s, %(keep)s)

-- name: fail
SELECT relay.fail(
    %(me)s, %(queue)s, %(seqs)s::bigint[], %(faults)s::text[]::relay.fault[], %(errors)s::text[],
    %(initial)s, %(maximum)s, %(max_attempts)s)

-- name: backlog
SELECT queue, state, count, oldest_due_age FROM relay.backlog()

-- name: make_room
-- Once it has freed a block this large, glibc keeps twice as much for reuse. Otherwise the backend hands each page's
-- memory back to the kernel and faults it in again, which is a seventh of its work.
SELECT length(repeat('x', 12000000))
