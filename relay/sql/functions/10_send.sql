-- Sending and cancelling. These run in the application's transaction and wait for no relay.

CREATE OR REPLACE FUNCTION relay.refuse(problem text, fix text DEFAULT '', code text DEFAULT '22023') RETURNS void
LANGUAGE plpgsql AS $$
BEGIN
    IF fix = '' THEN
        RAISE EXCEPTION USING MESSAGE = 'relay: ' || problem, ERRCODE = code;
    END IF;
    RAISE EXCEPTION USING MESSAGE = 'relay: ' || problem, HINT = fix, ERRCODE = code;
END $$;

CREATE OR REPLACE FUNCTION relay.check_queue_name(name text) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF coalesce(octet_length(name), 0) NOT BETWEEN 1 AND 249 THEN
        PERFORM relay.refuse(format('a queue name must be 1 to 249 bytes long, and this one is %s',
                                    coalesce(nullif(octet_length(name), 0)::text, 'empty')));
    END IF;
END $$;

-- True for a header's value of the form {"base64": "..."}. PostgreSQL's own encode() breaks its lines.
CREATE OR REPLACE FUNCTION relay.is_binary_header(value jsonb) RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
DECLARE
    digits text := translate(value ->> 'base64', E'\r\n', '');
BEGIN
    RETURN (value = jsonb_build_object('base64', value ->> 'base64') AND length(digits) % 4 = 0
            AND digits COLLATE "C" ~ '^[A-Za-z0-9+/]*={0,2}$') IS TRUE;
END $$;

-- The slow half of admit(): says what is wrong with a suspect message, if anything is.
CREATE OR REPLACE FUNCTION relay.check_message(m relay.outbox, old_size integer) RETURNS void LANGUAGE plpgsql AS $$
DECLARE
    forms integer := num_nonnulls(m.payload, m.payload_bytes, nullif(m.tombstone, false));
    key_size integer := coalesce(octet_length(m.key_bytes), octet_length(m.key));
    size_limit integer := (SELECT max_message_bytes FROM relay.settings);
BEGIN
    PERFORM relay.check_queue_name(m.queue);
    IF forms <> 1 THEN
        PERFORM relay.refuse(
            format('a message needs exactly one of payload, payload_bytes and tombstone, and this one has %s', forms));
    ELSIF m.tombstone AND m.key IS NULL THEN
        PERFORM relay.refuse('a tombstone needs a key');
    ELSIF key_size > 1024 THEN
        PERFORM relay.refuse(format('the key is %s bytes, over the limit of 1024', key_size));
    ELSIF m.key <> relay.key_text(m.key_bytes) THEN
        PERFORM relay.refuse('a message takes key or key_bytes, not both');
    ELSIF m.size > greatest(size_limit, old_size) AND (m.version IS NULL OR old_size IS NOT NULL) THEN  -- or is a replay
        PERFORM relay.refuse(format('the message is too large: %s bytes, over the limit of %s', m.size, size_limit),
            'Send a reference to the data, or raise the topic''s limit and call relay.set_max_message_bytes().');
    ELSIF jsonb_typeof(m.headers) <> 'object' THEN
        PERFORM relay.refuse(format('headers must be a flat JSON object, not a JSON %s', jsonb_typeof(m.headers)));
    ELSIF m.headers @? 'strict $.* ? (@.type() == "object" || @.type() == "array")' AND EXISTS (
        SELECT FROM jsonb_each(m.headers) WHERE jsonb_typeof(value) IN ('object', 'array') AND NOT relay.is_binary_header(value))
    THEN
        PERFORM relay.refuse('headers must be a flat JSON object, and one holds a nested object or array',
                             'A binary value is written {"base64": "AP8="}, in the standard alphabet and with its padding.');
    ELSIF m.deliver_at > '9999-12-30Z' THEN
        PERFORM relay.refuse(format('deliver_at is %s, so the message would never be due', m.deliver_at));
    END IF;
END $$;

-- Checks a new or edited message and gives it its place. Updating seq to null sends it to the back of its queue
-- afresh. Each transaction pays to set up every expression that it reaches, so a plain message meets only three.
-- It runs with the sender's own rights, because switching role and search_path would add a sixth to the cost.
CREATE OR REPLACE FUNCTION relay.admit() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    NEW.size := coalesce(octet_length(NEW.payload::text), octet_length(NEW.payload_bytes), 0)
        + coalesce(octet_length(NEW.key), 0) + coalesce(octet_length(NEW.headers::text), 0);
    -- The cast refuses what jsonb refuses: one such row would fail every query of relay.messages.
    IF (NEW.size <= 1000000 AND num_nonnulls(NEW.payload::jsonb, NEW.payload_bytes) = 1 AND NOT NEW.tombstone
        AND NEW.key_bytes IS NULL
        AND octet_length(NEW.queue) BETWEEN 1 AND 249 AND coalesce(octet_length(NEW.key), 0) <= 1024
        AND (NEW.headers IS NULL OR NOT NEW.headers @? 'strict $.* ? (@.type() == "object" || @.type() == "array")')
        AND (NEW.deliver_at IS NULL OR NEW.deliver_at BETWEEN 'epoch' AND '9999-12-30Z') AND NEW.id IS NOT NULL)
        IS NOT TRUE
    THEN
        NEW.id := coalesce(NEW.id, gen_random_uuid());
        NEW.headers := nullif(NEW.headers, 'null');
        NEW.deliver_at := CASE WHEN NEW.deliver_at >= 'epoch' THEN NEW.deliver_at END;  -- such as -infinity
        NEW.tombstone := NEW.tombstone IS TRUE;
        IF NEW.key_bytes IS NOT NULL THEN
            NEW.size := NEW.size - coalesce(octet_length(NEW.key), 0) + octet_length(NEW.key_bytes);
            NEW.key := coalesce(NEW.key, relay.key_text(NEW.key_bytes));
        END IF;
        PERFORM relay.check_message(NEW, OLD.size), NEW.payload::jsonb;
    END IF;
    -- Until a pull queue has been declared, a look at this sequence saves the query below.
    IF TG_OP = 'INSERT' AND NEW.deliver_at IS NULL AND pg_sequence_last_value('relay.queues_number_seq') IS NULL THEN
        RETURN NEW;
    END IF;

    -- A restored row keeps its place, and so does an edited one unless the edit moves it.
    IF TG_OP = 'UPDATE' THEN
        IF NEW.seq IS NOT NULL AND (NEW.stage = 'dead'
            OR (NEW.queue, NEW.key, NEW.key_bytes, NEW.deliver_at)
               IS NOT DISTINCT FROM (OLD.queue, OLD.key, OLD.key_bytes, OLD.deliver_at))
        THEN
            IF NEW.fault IS NOT NULL THEN
                NEW.due_at := clock_timestamp();
            END IF;
            RETURN NEW;
        END IF;
        SELECT 'push', 0, 0, NULL, NULL, NULL, NULL, NULL, NULL, pg_current_xact_id()
        INTO NEW.stage, NEW.attempts, NEW.rejections, NEW.fault, NEW.cause, NEW.last_error, NEW.due_at, NEW.lease_token,
             NEW.lease_expires_at, NEW.xid;
        SELECT NULL, NULL, NULL, nextval('relay.seq') INTO NEW.lapses, NEW.excused, NEW.traceback, NEW.seq;
        -- It keeps its version, unless it joins its key's order only now.
        NEW.version := CASE WHEN OLD.stage <> 'scheduled' AND (NEW.key, NEW.key_bytes, NEW.deliver_at)
                                 IS NOT DISTINCT FROM (OLD.key, OLD.key_bytes, OLD.deliver_at)
                            THEN coalesce(OLD.version, OLD.seq) END;
    ELSIF NEW.stage <> 'push' OR NEW.attempts > 0 THEN
        RETURN NEW;
    END IF;

    IF NEW.deliver_at > clock_timestamp() THEN
        NEW.stage := 'scheduled';
        NEW.due_at := NEW.deliver_at;
    ELSIF EXISTS (SELECT FROM relay.queues q WHERE q.name = NEW.queue) THEN
        NEW.stage := 'pull';
        NEW.due_at := clock_timestamp();
    END IF;
    RETURN NEW;
END $$;

CREATE OR REPLACE TRIGGER admit
BEFORE INSERT OR UPDATE OF seq, queue, key, key_bytes, payload, payload_bytes, tombstone, headers, deliver_at ON relay.outbox
FOR EACH ROW EXECUTE FUNCTION relay.admit();

CREATE OR REPLACE FUNCTION relay.send(
    queue text, payload json, key text DEFAULT NULL, headers jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    id uuid DEFAULT NULL, payload_bytes bytea DEFAULT NULL, tombstone boolean DEFAULT false
) RETURNS uuid LANGUAGE plpgsql AS $$
BEGIN
    id := coalesce(id, gen_random_uuid());
    INSERT INTO relay.outbox (queue, payload, key, headers, deliver_at, id, payload_bytes, tombstone)
    VALUES (queue, payload, key, headers, deliver_at, id, payload_bytes, tombstone);
    RETURN id;
END $$;

CREATE OR REPLACE FUNCTION relay.send(
    queue text, payload jsonb, key text DEFAULT NULL, headers jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    id uuid DEFAULT NULL, payload_bytes bytea DEFAULT NULL, tombstone boolean DEFAULT false
) RETURNS uuid LANGUAGE sql
RETURN relay.send(queue, payload::json, key, headers, deliver_at, id, payload_bytes, tombstone);

-- Literals, and strings bound by a driver, resolve to this one.
CREATE OR REPLACE FUNCTION relay.send(
    queue text, payload text DEFAULT NULL, key text DEFAULT NULL, headers jsonb DEFAULT NULL,
    deliver_at timestamptz DEFAULT NULL, id uuid DEFAULT NULL, payload_bytes bytea DEFAULT NULL,
    tombstone boolean DEFAULT false
) RETURNS uuid LANGUAGE sql
RETURN relay.send(queue, payload::json, key, headers, deliver_at, id, payload_bytes, tombstone);

-- The same with `key_bytes`. It has no default, so no call without it is ambiguous. Each takes the place of a text
-- parameter above and leaves the other types in theirs, so a call by position with literals still goes there.
CREATE OR REPLACE FUNCTION relay.send(
    queue text, payload json, key_bytes bytea, headers jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    id uuid DEFAULT NULL, payload_bytes bytea DEFAULT NULL, tombstone boolean DEFAULT false, key text DEFAULT NULL
) RETURNS uuid LANGUAGE plpgsql AS $$
BEGIN
    id := coalesce(id, gen_random_uuid());
    INSERT INTO relay.outbox (queue, payload, key, key_bytes, headers, deliver_at, id, payload_bytes, tombstone)
    VALUES (queue, payload, key, key_bytes, headers, deliver_at, id, payload_bytes, tombstone);
    RETURN id;
END $$;

CREATE OR REPLACE FUNCTION relay.send(
    queue text, payload jsonb, key_bytes bytea, headers jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    id uuid DEFAULT NULL, payload_bytes bytea DEFAULT NULL, tombstone boolean DEFAULT false, key text DEFAULT NULL
) RETURNS uuid LANGUAGE sql
RETURN relay.send(queue, payload::json, key_bytes, headers, deliver_at, id, payload_bytes, tombstone, key);

CREATE OR REPLACE FUNCTION relay.send(
    queue text, payload text, key_bytes bytea, headers jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    id uuid DEFAULT NULL, payload_bytes bytea DEFAULT NULL, tombstone boolean DEFAULT false, key text DEFAULT NULL
) RETURNS uuid LANGUAGE sql
RETURN relay.send(queue, payload::json, key_bytes, headers, deliver_at, id, payload_bytes, tombstone, key);

CREATE OR REPLACE FUNCTION relay.send(
    queue text, key_bytes bytea, key text DEFAULT NULL, headers jsonb DEFAULT NULL, deliver_at timestamptz DEFAULT NULL,
    id uuid DEFAULT NULL, payload_bytes bytea DEFAULT NULL, tombstone boolean DEFAULT false
) RETURNS uuid LANGUAGE sql
RETURN relay.send(queue, NULL::json, key_bytes, headers, deliver_at, id, payload_bytes, tombstone, key);

-- Locks what it removes. If a promotion or a lease got there first, it waits for that and looks again,
-- so a message that it counts is never delivered. Plan: outbox_id or outbox_key.
CREATE OR REPLACE FUNCTION relay.cancel_matching(id uuid, queue text, key text, key_bytes bytea) RETURNS integer
LANGUAGE plpgsql AS $$
#variable_conflict use_variable
DECLARE
    name text := relay.key_name(key, key_bytes);
    rows tid[];
BEGIN
    IF id IS NOT NULL THEN
        rows := ARRAY(
            SELECT o.ctid FROM relay.outbox o
            WHERE o.id = id AND o.stage <> 'push' AND o.stage <> 'dead'
              AND (o.queue <> queue OR key IS NOT NULL AND relay.key_name(o.key, o.key_bytes) IS DISTINCT FROM name) IS NOT TRUE
              AND (o.lease_expires_at > clock_timestamp()) IS NOT TRUE
            FOR UPDATE);
    ELSIF queue IS NOT NULL AND key IS NOT NULL THEN
        rows := ARRAY(
            SELECT o.ctid FROM relay.outbox o
            WHERE o.queue = queue AND o.key = key AND relay.key_name(o.key, o.key_bytes) = name
              AND o.stage <> 'push' AND o.stage <> 'dead' AND (o.lease_expires_at > clock_timestamp()) IS NOT TRUE
            ORDER BY o.stage, relay.turn(o.stage, o.attempts, o.seq) FOR UPDATE);
    ELSE
        PERFORM relay.refuse('cancel needs an id, or both a queue and a key');
    END IF;
    DELETE FROM relay.outbox WHERE ctid = ANY (rows);
    RETURN cardinality(rows);
END $$;

CREATE OR REPLACE FUNCTION relay.cancel(id uuid DEFAULT NULL, queue text DEFAULT NULL, key text DEFAULT NULL)
RETURNS integer LANGUAGE plpgsql AS $$
BEGIN
    RETURN relay.cancel_matching(id, queue, key, NULL);
END $$;

-- Literals prefer text to varchar, so cancel('an id', 'a queue') goes to the one above.
CREATE OR REPLACE FUNCTION relay.cancel(key_bytes bytea, queue varchar, id uuid DEFAULT NULL) RETURNS integer
LANGUAGE plpgsql AS $$
BEGIN
    RETURN relay.cancel_matching(id, queue, relay.key_text(key_bytes), key_bytes);
END $$;

CREATE OR REPLACE FUNCTION relay.set_max_message_bytes(bytes integer) RETURNS void LANGUAGE plpgsql AS $$
BEGIN
    IF (bytes BETWEEN 1000000 AND 16777216) IS NOT TRUE THEN
        PERFORM relay.refuse(format('the message size limit must be from 1000000 to 16777216 bytes, not %s', bytes));
    END IF;
    UPDATE relay.settings SET max_message_bytes = bytes;
END $$;
