-- Recurring messages. Relays and receivers work out the ticks, and whichever comes first sends each one.

-- Calling it again replaces the schedule, and keeps its next tick unless the expression or the zone has changed.
CREATE OR REPLACE FUNCTION relay.schedule(
    name text, cron text, queue text, payload json, timezone text DEFAULT 'UTC', key text DEFAULT NULL,
    headers jsonb DEFAULT NULL
) RETURNS void LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    zone text := (SELECT min(z.name) FROM pg_timezone_names z WHERE lower(z.name) = lower(btrim(timezone)));
    fields text[] := regexp_split_to_array(btrim(cron, E' \t\r\n'), '\s+');
    message relay.outbox;
BEGIN
    IF coalesce(octet_length(name), 0) NOT BETWEEN 1 AND 249 THEN
        PERFORM relay.refuse('a schedule''s name must be 1 to 249 bytes long');
    ELSIF zone IS NULL THEN
        PERFORM relay.refuse(format('%L is not a time zone', timezone), 'Give a name such as UTC or Europe/Berlin.');
    ELSIF (cardinality(fields) IN (5, 6) AND cron ~ '^[0-9A-Za-z*/,#\s-]+$' AND octet_length(cron) <= 1000) IS NOT TRUE THEN
        PERFORM relay.refuse(format('%L is not a cron expression', left(cron, 100)),
                             'Give the minute, hour, day, month and weekday, and perhaps the second, as in ''30 6 * * MON''.');
    END IF;
    SELECT queue, key, nullif(headers, 'null'), payload, false, octet_length(concat(payload::jsonb, key, headers))
    INTO message.queue, message.key, message.headers, message.payload, message.tombstone, message.size;
    PERFORM relay.check_message(message, NULL);
    INSERT INTO relay.schedules AS s
    VALUES (name, array_to_string(fields, ' '), zone, clock_timestamp(), NULL, NULL, queue, key, message.headers, payload)
    ON CONFLICT ON CONSTRAINT schedules_pkey DO UPDATE
    SET cron = excluded.cron, timezone = zone, error = NULL, queue = queue, key = key, headers = excluded.headers, payload = payload,
        since = CASE WHEN (s.cron, s.timezone) = (excluded.cron, zone) THEN s.since ELSE excluded.since END,
        next_at = CASE WHEN (s.cron, s.timezone) = (excluded.cron, zone) THEN s.next_at END;
END $$;

CREATE OR REPLACE FUNCTION relay.schedule(
    name text, cron text, queue text, payload jsonb, timezone text DEFAULT 'UTC', key text DEFAULT NULL,
    headers jsonb DEFAULT NULL
) RETURNS void LANGUAGE sql RETURN relay.schedule(name, cron, queue, payload::json, timezone, key, headers);

-- Literals, and strings bound by a driver, resolve to this one.
CREATE OR REPLACE FUNCTION relay.schedule(
    name text, cron text, queue text, payload text, timezone text DEFAULT 'UTC', key text DEFAULT NULL,
    headers jsonb DEFAULT NULL
) RETURNS void LANGUAGE sql RETURN relay.schedule(name, cron, queue, payload::json, timezone, key, headers);

-- Whether there was one. What it has sent stays.
CREATE OR REPLACE FUNCTION relay.unschedule(name text) RETURNS boolean LANGUAGE plpgsql AS $$
BEGIN
    DELETE FROM relay.schedules s WHERE s.name = unschedule.name;
    RETURN FOUND;
END $$;

-- Those that are new, or have a tick within `seconds`, with times as seconds since the epoch. It reads the whole table.
CREATE OR REPLACE FUNCTION relay.coming_schedules(seconds float8)
RETURNS TABLE (name text, cron text, timezone text, since float8, next_at float8, now float8) LANGUAGE plpgsql AS $$
BEGIN
    RETURN QUERY
    SELECT s.name, s.cron, s.timezone, date_part('epoch', s.since), date_part('epoch', s.next_at),
           date_part('epoch', clock_timestamp())
    FROM relay.schedules s
    WHERE s.next_at <= statement_timestamp() + make_interval(secs => seconds) OR s.next_at IS NULL AND s.error IS NULL
    ORDER BY s.next_at NULLS FIRST LIMIT 1000;
END $$;

-- Moves schedules on, each given as [name, since, tick, next tick, error], and sends the tick if there is one. It passes
-- by a schedule that another has moved or changed since it was read, or has locked. Returns how many it moved.
CREATE OR REPLACE FUNCTION relay.tick(steps jsonb) RETURNS integer LANGUAGE plpgsql AS $$
DECLARE
    step jsonb;
    s relay.schedules;
    moved integer := 0;
BEGIN
    FOR step IN SELECT jsonb_array_elements(steps) LOOP
        SELECT * INTO s FROM relay.schedules
        WHERE name = step ->> 0 AND abs(date_part('epoch', since) - (step ->> 1)::float8) < 1e-5
          AND next_at IS NOT DISTINCT FROM to_timestamp((step ->> 2)::float8) FOR UPDATE SKIP LOCKED;
        CONTINUE WHEN NOT FOUND;
        s.error := step ->> 4;
        BEGIN
            PERFORM relay.send(s.queue, s.payload, s.key, coalesce(s.headers, '{}') || jsonb_build_object(
                'relay-tick', to_char(s.next_at AT TIME ZONE 'UTC', 'YYYY-MM-DD"T"HH24:MI:SS"Z"')))
            WHERE s.next_at IS NOT NULL;
        EXCEPTION WHEN invalid_parameter_value THEN  -- the size limit has been lowered
            s.error := SQLERRM;
        END;
        UPDATE relay.schedules SET next_at = to_timestamp((step ->> 3)::float8), error = s.error WHERE name = s.name;
        moved := moved + 1;
    END LOOP;
    RETURN moved;
END $$;
