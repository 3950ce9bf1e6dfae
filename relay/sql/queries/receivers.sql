-- Like those for clients, these run on any of the supported drivers, so they take and return only text, numbers and bytes.

-- name: read_committed
SET TRANSACTION ISOLATION LEVEL READ COMMITTED

-- name: receive
SELECT * FROM relay.receive_for_handlers(%(queue)s::text, %(most)s::integer, %(budget)s::integer, %(takes_suspect)s::boolean)

-- name: wait_for_sends
SELECT relay.last_seq() FROM relay.wait(%(last_seq)s::bigint, %(quiet)s::float8, %(timeout)s::float8)

-- name: begin_job
SELECT relay.begin_job(%(receiver)s::integer, %(job)s::integer, %(tokens)s::text::uuid[], %(is_shared)s::boolean)

-- name: begin_job_and_claim
SELECT relay.claim(%(events)s::text::jsonb, make_interval(secs => %(keep)s::float8))
FROM relay.begin_job(%(receiver)s::integer, %(job)s::integer, %(tokens)s::text::uuid[], %(is_shared)s::boolean)

-- name: end_job
SELECT relay.end_job(%(job)s::integer, %(tokens)s::text::uuid[])

-- name: keep_leases
SELECT relay.keep_leases(%(tokens)s::text::uuid[])

-- name: announce_alone
SELECT relay.announce_alone(%(token)s::text::uuid)

-- name: end_leases
SELECT relay.end_leases(%(endings)s::text::jsonb)

-- name: report_receiver
SELECT relay.report_receiver(%(number)s::integer, %(patience)s::float8, %(report)s::text::jsonb)::text

-- name: remove_receiver
SELECT relay.remove_receiver(%(number)s::integer)

-- name: end_transactions
-- With the caller's own rights, which reach the sessions of its role.
SELECT count(pg_terminate_backend(pid)) FROM relay.jobs_of(%(receiver)s::integer) WHERE job = coalesce(%(job)s::integer, job)

-- name: aside_queue
SELECT relay.aside_queue(%(scope)s::text)

-- name: note_start
SELECT relay.note_start(%(scope)s::text, %(partition)s::integer, %(record)s::text, %(id)s::text, %(takes_suspect)s::boolean)

-- name: set_aside
SELECT relay.set_aside(
    %(scope)s::text, %(partition)s::integer, %(offset)s::bigint, %(place)s::text, make_interval(secs => %(keep)s::float8),
    %(queue)s::text, %(key)s::bytea, %(value)s::bytea, %(headers)s::text::jsonb, %(error)s::text, %(traceback)s::text)

-- name: coming_schedules
SELECT * FROM relay.coming_schedules(%(seconds)s::float8)

-- name: tick
SELECT relay.tick(%(steps)s::text::jsonb)
