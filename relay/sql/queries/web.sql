-- name: browse
SELECT place::text, lines FROM relay.browse(%(selection)s, %(most)s, %(patience)s, %(place)s::jsonb)

-- name: message_at
SELECT details, payload FROM relay.message_at(%(queue)s, %(seq)s, %(delivered_at)s::timestamptz, %(most_bytes)s)

-- name: neighbours
SELECT lines, is_whole FROM relay.neighbours(%(queue)s, %(key)s, %(seq)s, %(is_later)s, %(most)s)

-- name: queue_details
SELECT relay.queue_details(%(queue)s)

-- name: past_rates
SELECT steps_ago, rates FROM relay.past_rates(%(step_seconds)s, %(steps)s)

-- name: lift_pause
SELECT relay.lift_pause(%(pattern)s)
