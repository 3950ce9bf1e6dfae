-- Sending the rows that a captured table already had. They are locked FOR SHARE first, so none can follow its own
-- tombstone, and a backfill gives way to a writer long before a deadlock could be found.

-- Sends what a query gives: a key, a payload and a problem for each row. Returns how many rows that was. For the log they
-- go into notes of about a megabyte, a line each, which take their place among the table's changes by themselves.
CREATE OR REPLACE FUNCTION relay.send_rows(c relay.captures, query text, low text[], high text[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    payload text := CASE WHEN c.envelope THEN 'relay.envelope(''backfill'', NULL, payload)' ELSE 'payload' END;
    notes uuid[];
    sent bigint;
BEGIN
    IF c.via = 'trigger' THEN
        EXECUTE format('SELECT count(relay.send_change(%s, %L, ''backfill'', key, %s::text, %s + nextval(''relay.seq''), problem)) '
                       'FROM (%s) r', c.number, c.queue, payload, relay.first_version(c.era), query)
        INTO sent USING low, high;
        RETURN sent;
    END IF;
    EXECUTE format($query$
        WITH lines AS MATERIALIZED (
            SELECT to_json(key) || E'\t' || coalesce(to_json(problem)::text, %s::text) AS line FROM (%s) r
        ), noted AS (
            INSERT INTO relay.log_notes (capture, rows)
            SELECT %s, string_agg(line, E'\n')
            FROM (SELECT line, sum(octet_length(line)) OVER (ROWS UNBOUNDED PRECEDING) / 1000000 AS note FROM lines) l
            GROUP BY note RETURNING id
        )
        SELECT ARRAY(TABLE noted), (SELECT count(*) FROM lines)
        $query$, payload, query, c.number)
    INTO notes, sent USING low, high;
    DELETE FROM relay.log_notes WHERE id = ANY (notes);
    RETURN sent;
END $$;

-- Sends one capture's next rows, and remembers how far it got.
CREATE OR REPLACE FUNCTION relay.backfill_batch(c relay.captures, rows integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    table_only text := (SELECT CASE relkind WHEN 'p' THEN '' ELSE 'ONLY ' END || c.source FROM pg_class WHERE oid = c.source);
    expressions record;
    keys text;
    texts text;
    low text;
    high text;
    last text[];
    range text;
    locked text;
    sent bigint;
BEGIN
    EXECUTE format('LOCK TABLE %s IN ROW SHARE MODE', table_only);  -- so that no column is renamed from here on
    expressions := relay.row_expressions(c, 't.%2$I');
    IF expressions.key IS NULL OR relay.has_lost_its_slot(c) THEN
        PERFORM relay.refuse(format('the capture of %s has stopped', c.source), '`relay status` says why, and how to mend it.');
    END IF;
    SELECT string_agg(format('t.%I', name), ', '), string_agg(format('t.%I::text', name), ', '),
           string_agg(format('$1[%s]::%s', place, type), ', '), string_agg(format('$2[%s]::%s', place, type), ', ')
    INTO keys, texts, low, high FROM relay.primary_key(c.source);
    range := CASE WHEN c.backfill_after IS NULL THEN 'true' ELSE format('(%s) > (%s)', keys, low) END;
    -- The end of the batch is found without locks: a locking read follows a row whose key has just changed.
    EXECUTE format('SELECT ARRAY[%s] FROM %s t WHERE %s ORDER BY %s OFFSET %s LIMIT 1', texts, table_only, range, keys, rows - 1)
    INTO last USING c.backfill_after;
    IF last IS NOT NULL THEN
        range := format('%s AND (%s) <= (%s)', range, keys, high);
    END IF;
    locked := format('(SELECT * FROM %s t WHERE %s FOR SHARE) t', table_only, range);
    BEGIN
        sent := relay.send_rows(c, format('SELECT %s AS key, %s AS payload, NULL::text AS problem FROM %s',
                                          expressions.key, expressions.payload, locked), c.backfill_after, last);
    EXCEPTION WHEN data_exception OR program_limit_exceeded THEN
        sent := relay.send_rows(c, format('SELECT r.* FROM %s, relay.read_row(%s, ROW(t.*)::%s) r', locked, c.number, relay.row_type(c.source)),
                                c.backfill_after, last);
    END;
    UPDATE relay.captures SET backfill_after = last, backfilled = backfilled + sent, backfill_done = last IS NULL
    WHERE number = c.number;
END $$;

-- One step, for the first of the table's captures that is not done. `sent` counts all of them.
CREATE OR REPLACE FUNCTION relay.backfill(
    source regclass, rows integer DEFAULT 1000, restart boolean DEFAULT false, queue text DEFAULT NULL,
    OUT sent bigint, OUT done boolean
) LANGUAGE plpgsql SET lock_timeout = '100ms' SET timezone = 'UTC' SET extra_float_digits = 1
SET intervalstyle = iso_8601 SET bytea_output = hex SET datestyle = ISO SET row_security = off SET jit = off AS $$
BEGIN
    IF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM relay.refuse('a backfill must run at the READ COMMITTED isolation level');
    END IF;
    PERFORM relay.renew_capture(c) FROM relay.captures_of(source, queue) c WHERE c.key_size IS NULL;
    IF EXISTS (SELECT FROM relay.captures_of(source, queue) c WHERE c.key_size IS NULL) THEN
        PERFORM relay.refuse(format('%s has changed since release 0.1.0 captured it', source), 'Call relay.capture() again.');
    ELSIF restart THEN
        DELETE FROM relay.unsent WHERE capture IN (SELECT number FROM relay.captures_of(source, queue));
        UPDATE relay.captures SET backfill_after = NULL, backfilled = 0, backfill_done = false
        WHERE number IN (SELECT c.number FROM relay.captures_of(backfill.source, backfill.queue) c);
    END IF;
    PERFORM relay.backfill_batch(c, rows) FROM relay.captures_of(source, queue) c WHERE NOT c.backfill_done LIMIT 1;
    SELECT sum(c.backfilled), bool_and(c.backfill_done) INTO sent, done FROM relay.captures_of(source, queue) c;
END $$;
