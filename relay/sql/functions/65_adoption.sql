-- An outbox table that the application has already: a trigger sends each row that is inserted into it.
--
-- Each adopted table has an overload of relay.adopted_row() that turns its row into a message. PostgreSQL tracks the
-- columns in that function's body, so a rename changes nothing, and dropping or retyping one is refused.

CREATE OR REPLACE FUNCTION relay.send_adopted() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    INSERT INTO relay.outbox (queue, id, key, key_bytes, payload, payload_bytes, tombstone, headers)
    SELECT * FROM relay.adopted_row(NEW);
    RETURN NULL;
END $$;

-- A string as Kafka Connect's JsonConverter writes it. A key that differed in one escape would have another partition.
-- It has capitals in its \u escapes, and escapes what lies beyond U+FFFF as two surrogates.
CREATE OR REPLACE FUNCTION relay.connect_json(value text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    first_of_four_bytes CONSTANT integer := 65536;
BEGIN
    IF (value COLLATE "C" ~ '[\u000b\u000e-\u001f\U00010000-\U0010ffff]') IS NOT TRUE THEN
        RETURN coalesce(to_json(value)::text, 'null');
    END IF;
    RETURN '"' || string_agg(CASE
        WHEN code >= first_of_four_bytes THEN
            '\u' || upper(to_hex(x'D800'::integer + (code - first_of_four_bytes) / 1024)) ||
            '\u' || upper(to_hex(x'DC00'::integer + (code - first_of_four_bytes) % 1024))
        WHEN written LIKE '"\\u%' THEN '\u' || upper(substr(written, 4, 4))
        ELSE substr(written, 2, length(written) - 2) END, '' ORDER BY place) || '"'
    FROM string_to_table(value, NULL) WITH ORDINALITY letters (letter, place), ascii(letter) code,
         CAST(to_json(letter) AS text) written;
END $$;

CREATE OR REPLACE FUNCTION relay.base64(bytes bytea) RETURNS text LANGUAGE sql IMMUTABLE
RETURN replace(encode(bytes, 'base64'), E'\n', '');

-- A nested value becomes its JSON text, so that it does not fail the application's insert.
CREATE OR REPLACE FUNCTION relay.flat_headers(headers jsonb) RETURNS jsonb LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    IF jsonb_typeof(headers) <> 'object' AND headers <> 'null' THEN
        PERFORM relay.refuse(format('headers must be a JSON object, not a JSON %s', jsonb_typeof(headers)));
    END IF;
    RETURN coalesce(jsonb_object_agg(key, CASE
        WHEN jsonb_typeof(value) IN ('object', 'array') AND NOT relay.is_binary_header(value) THEN to_jsonb(value::text)
        ELSE value END), '{}')
    FROM jsonb_each(nullif(headers, 'null'));
END $$;

-- What kind of value a column holds: text, integer, uuid, json, jsonb or bytea. It refuses any that is not `allowed`.
CREATE OR REPLACE FUNCTION relay.column_kind(source regclass, name text, part text, allowed text[], fix text DEFAULT '')
RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    type pg_type;
    kind text;
BEGIN
    SELECT t.* INTO type FROM pg_attribute a JOIN pg_type t ON t.oid = a.atttypid
    WHERE a.attrelid = source AND a.attname::text = name AND a.attnum > 0;
    IF NOT FOUND THEN
        PERFORM relay.refuse(format('%s has no column %L to give the %s. It has %s', source, name, part, (
            SELECT string_agg(attname, ', ' ORDER BY attnum) FROM pg_attribute
            WHERE attrelid = source AND attnum > 0 AND NOT attisdropped)));
    END IF;
    PERFORM relay.refuse_virtual(source, ARRAY[name]);
    WHILE type.typtype = 'd' LOOP
        SELECT * INTO type FROM pg_type WHERE oid = type.typbasetype;
    END LOOP;
    kind := CASE WHEN type.typtype = 'e' OR type.oid = 'varchar'::regtype THEN 'text'
                 WHEN type.oid IN ('smallint'::regtype, 'bigint'::regtype) THEN 'integer' ELSE type.oid::regtype::text END;
    IF kind <> ALL (allowed) THEN
        PERFORM relay.refuse(format('the column %I has the type %s, and the %s must be %s',
                                    name, type.oid::regtype, part, array_to_string(allowed, ' or ')), fix);
    END IF;
    RETURN kind;
END $$;

-- The functions below give SQL for a part of the message, in terms of the row $1.

CREATE OR REPLACE FUNCTION relay.column_sql(name text) RETURNS text LANGUAGE sql IMMUTABLE
RETURN '($1).' || quote_ident(name);

-- The template is text with {column} in it.
CREATE OR REPLACE FUNCTION relay.queue_sql(source regclass, template text) RETURNS text LANGUAGE plpgsql STABLE AS $$
DECLARE
    piece text[];
    parts text[];
BEGIN
    IF (template ~ '^([^{}]|\{[^{}]+\})+$') IS NOT TRUE THEN
        PERFORM relay.refuse('give the queue as a name, with {column} where a column''s value goes');
    END IF;
    FOR piece IN SELECT regexp_matches(template, '([^{}]+)|\{([^{}]+)\}', 'g') LOOP
        IF piece[1] IS NOT NULL THEN
            PERFORM relay.check_queue_name(piece[1]);
        ELSE
            PERFORM relay.column_kind(source, piece[2], 'queue', '{text,integer,uuid}');
        END IF;
        parts := parts || (coalesce(quote_literal(piece[1]), relay.column_sql(piece[2])) || '::text');
    END LOOP;
    RETURN array_to_string(parts, ' || ');
END $$;

-- A key or a payload as the Kafka Connect converter writes it, or with none, as it is stored.
-- `kind` is that of the result: text, bytea, or for JSON that goes as it is, json or jsonb.
CREATE OR REPLACE FUNCTION relay.converted_sql(
    source regclass, name text, part text, allowed text[], converter text, schemas_enable boolean, OUT kind text, OUT sql text
) LANGUAGE plpgsql STABLE AS $$
DECLARE
    writes text := (
        SELECT known.writes FROM (VALUES
            ('org.apache.kafka.connect.storage.', 'StringConverter', 'text'),
            ('org.apache.kafka.connect.json.', 'JsonConverter', 'json'),
            ('org.apache.kafka.connect.converters.', 'ByteArrayConverter', 'bytea'),
            ('io.debezium.converters.', 'BinaryDataConverter', 'bytea')) known (package, class, writes)
        WHERE converter IN (class, package || class));
BEGIN
    kind := relay.column_kind(source, name, part, allowed);
    IF converter IS NOT NULL AND writes IS NULL THEN
        PERFORM relay.refuse(format('the %s''s converter %L is not understood', part, converter),
            'Known are StringConverter, JsonConverter, ByteArrayConverter and BinaryDataConverter. For Avro or Protobuf, '
            'have the application write the bytes to a bytea column.');
    ELSIF writes = 'json' AND schemas_enable IS NOT FALSE THEN
        PERFORM relay.refuse('JsonConverter is understood only with schemas.enable=false, which is not its default',
                             'If your connector has that, say so: --no-schemas, or schemas_enable => false.');
    ELSIF writes <> 'json' AND (writes = 'bytea') <> (kind = 'bytea') THEN
        PERFORM relay.refuse(format('%s is not a converter for the %s column %I', converter, kind, name));
    END IF;

    sql := relay.column_sql(name) || CASE kind WHEN 'bytea' THEN '::bytea' ELSE '::text' END;
    IF writes = 'json' THEN
        sql := format(CASE kind WHEN 'integer' THEN 'coalesce(%s, ''null'')' WHEN 'bytea' THEN 'relay.connect_json(relay.base64(%s))'
                                ELSE 'relay.connect_json(%s)' END, sql);
    END IF;
    IF writes = 'json' OR kind IN ('integer', 'uuid') THEN
        kind := 'text';
    END IF;
END $$;

-- For the columns payload, payload_bytes and tombstone. `payload` takes only what jsonb does, which an escape may not be.
CREATE OR REPLACE FUNCTION relay.payload_sql(kind text, sql text) RETURNS text LANGUAGE sql STABLE
RETURN format(CASE kind
    WHEN 'bytea' THEN 'NULL::json, %1$s'
    WHEN 'text' THEN 'NULL::json, convert_to(%1$s, ''UTF8'')'
    WHEN 'jsonb' THEN '%1$s::json, NULL::bytea'
    ELSE 'CASE WHEN strpos(%1$s, ''\u'') = 0 THEN %1$s::json END, CASE WHEN strpos(%1$s, ''\u'') > 0 THEN convert_to(%1$s, ''UTF8'') END'
END || ', %1$s IS NULL', sql);

-- `headers` names a column with an object of them, and `header_columns` maps further names to a column each.
CREATE OR REPLACE FUNCTION relay.headers_sql(source regclass, headers text, header_columns jsonb) RETURNS text
LANGUAGE plpgsql STABLE AS $$
DECLARE
    header record;
    parts text[];
BEGIN
    IF headers IS NOT NULL THEN
        PERFORM relay.column_kind(source, headers, 'headers', '{json,jsonb}');
        parts := ARRAY[format('relay.flat_headers(%s::jsonb)', relay.column_sql(headers))];
    END IF;
    FOR header IN SELECT * FROM jsonb_each_text(header_columns) LOOP
        parts := parts || format(
            CASE relay.column_kind(source, header.value, 'header ' || header.key, '{text,integer,uuid,boolean,json,jsonb,bytea}')
                WHEN 'bytea' THEN 'jsonb_build_object(%1$L, CASE WHEN %2$s IS NOT NULL THEN jsonb_build_object(''base64'', relay.base64(%2$s)) END)'
                ELSE 'jsonb_build_object(%1$L, %2$s::text)' END,
            header.key, relay.column_sql(header.value));
    END LOOP;
    RETURN coalesce('nullif(' || array_to_string(parts, ' || ') || ', ''{}'')', 'NULL::jsonb');
END $$;

CREATE OR REPLACE FUNCTION relay.is_adopted(source regclass) RETURNS boolean LANGUAGE sql STABLE
RETURN EXISTS (SELECT FROM pg_trigger WHERE tgrelid = source AND tgname = 'relay_adopted');

-- Sends the rows that meet the condition, which is SQL and runs with the caller's own rights. The caller has locked the
-- table, so each row is either met here or sent by the trigger, later.
CREATE OR REPLACE FUNCTION relay.send_pending(source regclass, condition text, order_by text[]) RETURNS bigint
LANGUAGE plpgsql AS $$
DECLARE
    sent bigint;
    pending text;
    has_ties boolean;
BEGIN
    IF relay.is_adopted(source) THEN
        PERFORM relay.refuse(format('%s is adopted already, so its pending rows could be sent twice, and out of order', source));
    ELSIF coalesce(order_by, '{}') = '{}' THEN
        PERFORM relay.refuse('pending rows need an order', 'Name the columns that give it: --order-by, or order_by.');
    ELSIF current_setting('transaction_isolation') <> 'read committed' THEN
        PERFORM relay.refuse('pending rows can be brought in only under READ COMMITTED: an older snapshot would miss some');
    ELSIF row_security_active(source) THEN
        PERFORM relay.refuse(format('row security hides rows of %s from %I', source, current_user), 'Use a role with BYPASSRLS.');
    END IF;
    pending := format(E'(SELECT %2$I.*::%1$s AS whole, rank() OVER (ORDER BY %3$s) AS place FROM %5$s WHERE (%4$s\n)) pending, '
                      'relay.adopted_row(whole) message',
        relay.row_type(source), (SELECT relname FROM pg_class WHERE oid = source),
        (SELECT string_agg(quote_ident(name), ', ') FROM unnest(order_by) name), condition, source);
    EXECUTE format('SELECT true FROM %s WHERE num_nonnulls(key, key_bytes) > 0 GROUP BY place, queue, key, key_bytes HAVING count(*) > 1',
                   pending) INTO has_ties;
    IF has_ties THEN
        PERFORM relay.refuse('some pending rows of one key are equal in the columns that give their order',
                             'Add a column that tells them apart. If rows are never updated or deleted, ctid does.');
    END IF;
    EXECUTE format('INSERT INTO relay.outbox (queue, id, key, key_bytes, payload, payload_bytes, tombstone, headers) '
                   'SELECT message.* FROM %s ORDER BY place', pending);
    GET DIAGNOSTICS sent = ROW_COUNT;
    RETURN sent;
EXCEPTION WHEN undefined_column OR undefined_function OR syntax_error OR datatype_mismatch THEN
    PERFORM relay.refuse('the condition or the order of the pending rows is wrong: ' || SQLERRM);
END $$;

-- Returns how many pending rows it sent. An empty name takes a preset's column away. Calling it again replaces the layout.
-- Runs with the caller's rights: it must own the table and the relay schema. Writers wait until its transaction ends.
CREATE OR REPLACE FUNCTION relay.adopt_table(
    source regclass, queue text DEFAULT NULL, payload text DEFAULT NULL, key text DEFAULT NULL, id text DEFAULT NULL,
    headers text DEFAULT NULL, header_columns jsonb DEFAULT NULL, key_converter text DEFAULT NULL,
    value_converter text DEFAULT NULL, schemas_enable boolean DEFAULT NULL, preset text DEFAULT NULL,
    pending text DEFAULT NULL, order_by text[] DEFAULT NULL
) RETURNS bigint LANGUAGE plpgsql SET lock_timeout = '500ms' AS $$
DECLARE
    class pg_class := (SELECT c FROM pg_class c WHERE c.oid = source);
    converted record;
    id_sql text := 'NULL::uuid';
    key_sql text := 'NULL::text, NULL::bytea';
    sent bigint := 0;
BEGIN
    IF preset = 'debezium' THEN
        SELECT coalesce(queue, 'outbox.event.{aggregatetype}'), coalesce(payload, 'payload'), coalesce(key, 'aggregateid'),
               coalesce(id, 'id') INTO queue, payload, key, id;
    END IF;
    IF preset <> 'debezium' THEN
        PERFORM relay.refuse(format('the only preset is debezium, not %L', preset));
    ELSIF preset IS NOT NULL AND (value_converter IS NULL OR key_converter IS NULL AND key <> '') THEN
        PERFORM relay.refuse('name the key.converter and the value.converter of your connector',
                             'They decide the bytes of a record, and so its partition: --key-converter and --value-converter.');
    ELSIF (class.relkind IN ('r', 'p') AND class.relnamespace <> 'relay'::regnamespace) IS NOT TRUE THEN
        PERFORM relay.refuse(format('%s is not a table of the application', source));
    ELSIF relay.has_children(source) THEN
        PERFORM relay.refuse(format('other tables inherit from %s, and their rows would not be sent', source), 'Adopt each of those.');
    ELSIF EXISTS (
        SELECT FROM pg_partitioned_table p, unnest(p.partattrs::smallint[], p.partclass::oid[]) part (attnum, opclass)
        JOIN pg_opclass o ON o.oid = part.opclass JOIN pg_type t ON t.oid = o.opcintype
        WHERE p.partrelid IN (SELECT relay.tables_of(source)) AND (t.oid IN ('boolean'::regtype, 'anyenum'::regtype) OR t.typcategory = 'D' AND EXISTS (
            SELECT FROM pg_attribute WHERE attrelid = p.partrelid AND attnum = part.attnum AND NOT (attnotnull OR atthasdef))))
    THEN
        PERFORM relay.refuse(format('%s seems to be partitioned by whether a row has been sent', source),
            'An UPDATE that moves a row to another partition inserts it, which would send it again. Adopt the partition for new rows.');
    ELSIF coalesce(payload, '') = '' THEN
        PERFORM relay.refuse('name the column that gives the payload');
    ELSIF pending IS NULL AND order_by <> '{}' THEN
        PERFORM relay.refuse('an order is for pending rows', 'Say which those are: --pending, or pending.');
    END IF;

    EXECUTE format('LOCK TABLE %s IN SHARE ROW EXCLUSIVE MODE', source);
    IF id <> '' THEN
        PERFORM relay.column_kind(source, id, 'id', '{uuid}',
            'Without an id column each message gets a new id. This one can go in a header: --id '''' --header NAME=COLUMN.');
        id_sql := relay.column_sql(id) || '::uuid';
    END IF;
    IF key <> '' THEN
        converted := relay.converted_sql(source, key, 'key', '{text,integer,uuid,bytea}', key_converter, schemas_enable);
        key_sql := format(CASE converted.kind WHEN 'bytea' THEN 'NULL::text, %s' ELSE '%s, NULL::bytea' END, converted.sql);
    END IF;
    converted := relay.converted_sql(source, payload, 'payload', '{text,json,jsonb,bytea}', value_converter, schemas_enable);
    EXECUTE format($function$
        CREATE OR REPLACE FUNCTION relay.adopted_row(relay_row %1$s) RETURNS TABLE (
            queue text, id uuid, key text, key_bytes bytea, payload json, payload_bytes bytea, tombstone boolean, headers jsonb
        ) LANGUAGE sql STABLE BEGIN ATOMIC SELECT %2$s, %3$s, %4$s, %5$s, %6$s; END;
        REVOKE ALL ON FUNCTION relay.adopted_row(%1$s) FROM PUBLIC;
        ALTER FUNCTION relay.adopted_row(%1$s) OWNER TO %7$s
        $function$,
        class.reltype::regtype, relay.queue_sql(source, queue), id_sql, key_sql, relay.payload_sql(converted.kind, converted.sql),
        relay.headers_sql(source, nullif(headers, ''), header_columns),
        (SELECT relowner::regrole FROM pg_class WHERE oid = 'relay.outbox'::regclass));
    IF pending IS NOT NULL THEN
        sent := relay.send_pending(source, pending, order_by);
    END IF;
    -- Whoever adds a partition copies the trigger to it, and needs this right for that.
    EXECUTE format('GRANT EXECUTE ON FUNCTION relay.send_adopted() TO %s', class.relowner::regrole);
    EXECUTE format('CREATE OR REPLACE TRIGGER relay_adopted AFTER INSERT ON %s FOR EACH ROW EXECUTE FUNCTION relay.send_adopted()', source);
    RETURN sent;
END $$;

-- Whether it was adopted. What it has sent stays. It locks the table against readers too, until its transaction ends.
CREATE OR REPLACE FUNCTION relay.unadopt_table(source regclass) RETURNS boolean
LANGUAGE plpgsql SET lock_timeout = '500ms' SET client_min_messages = warning AS $$
BEGIN
    IF NOT relay.is_adopted(source) THEN
        RETURN false;
    END IF;
    EXECUTE format('DROP TRIGGER relay_adopted ON %s; DROP FUNCTION IF EXISTS relay.adopted_row(%s)',
                   source, relay.row_type(source));
    RETURN true;
END $$;

-- It reads only the catalog.
CREATE OR REPLACE FUNCTION relay.adoption_problems() RETURNS SETOF jsonb LANGUAGE plpgsql STABLE AS $$
BEGIN
    RETURN QUERY
    SELECT jsonb_build_object('kind', 'adoption_outdated', 'table', source::text, 'error', misfit) FROM (
        SELECT t.tgrelid::regclass AS source, CASE
            WHEN NOT EXISTS (SELECT FROM pg_proc WHERE pronamespace = 'relay'::regnamespace AND proname = 'adopted_row'
                               AND proargtypes[0] = relay.row_type(t.tgrelid))  -- a lookup by name would need rights on its schema
                THEN 'a column in use has been dropped, and inserts fail'
            WHEN relay.has_children(t.tgrelid) THEN 'another table inherits from it, and that one''s rows are not sent'
            WHEN EXISTS (SELECT FROM pg_trigger WHERE tgname = t.tgname AND tgrelid IN (SELECT relay.tables_of(t.tgrelid))
                           AND tgenabled NOT IN ('O', 'A')) THEN 'its trigger is disabled' END AS misfit
        FROM pg_trigger t WHERE t.tgname = 'relay_adopted' AND t.tgparentid = 0) adopted
    WHERE misfit IS NOT NULL;
END $$;
