-- Everything leaves the database as UTF-8. One with another encoding, SQL_ASCII above all, can hold text that has no
-- such form, and one such value fails the whole query that reads it.

-- IMMUTABLE, so a plan for a database in UTF-8 leaves all the checks out.
CREATE OR REPLACE FUNCTION relay.is_utf8() RETURNS boolean LANGUAGE plpgsql IMMUTABLE AS $$
BEGIN
    RETURN getdatabaseencoding() = 'UTF8';
END $$;

-- Null if the text has no form in UTF-8.
CREATE OR REPLACE FUNCTION relay.to_utf8(value text) RETURNS bytea LANGUAGE plpgsql STABLE STRICT AS $$
BEGIN
    RETURN convert_to(value, 'UTF8');
EXCEPTION WHEN character_not_in_repertoire OR untranslatable_character THEN
    RETURN NULL;
END $$;

CREATE OR REPLACE FUNCTION relay.is_readable(value text) RETURNS boolean LANGUAGE sql STABLE
RETURN relay.is_utf8() OR value IS NULL OR relay.to_utf8(value) IS NOT NULL;

-- For showing: unreadable text gets a question mark for each character outside ASCII.
CREATE OR REPLACE FUNCTION relay.legible(value text) RETURNS text LANGUAGE sql STABLE
RETURN CASE WHEN relay.is_readable(value) THEN value ELSE regexp_replace(value, '[^[:ascii:]]', '?', 'g') END;

-- Names the part of a message that is unreadable, if any is.
CREATE OR REPLACE FUNCTION relay.encoding_problem(message relay.outbox) RETURNS text LANGUAGE sql STABLE
RETURN 'the message''s ' || CASE
    WHEN NOT relay.is_readable(message.queue) THEN 'queue name'
    WHEN NOT relay.is_readable(message.key) THEN 'key'
    WHEN NOT relay.is_readable(message.headers::text) THEN 'header text'
    WHEN NOT relay.is_readable(message.payload::text) THEN 'payload'
END || ' has bytes that are not valid in UTF-8';

-- Any other part is taken, so that no write of the application fails, and holds only its key. A name could not be shown.
CREATE OR REPLACE FUNCTION relay.refuse_unreadable() RETURNS trigger LANGUAGE plpgsql AS $$
BEGIN
    IF NOT relay.is_readable(NEW.queue) THEN
        PERFORM relay.refuse(relay.encoding_problem(NEW));
    END IF;
    RETURN NEW;
END $$;

-- A database in UTF-8 checks its text itself, so its senders do not pay for this trigger.
DO $$ BEGIN
    IF NOT relay.is_utf8() THEN
        CREATE OR REPLACE TRIGGER refuse_unreadable BEFORE INSERT OR UPDATE OF queue
        ON relay.outbox FOR EACH ROW EXECUTE FUNCTION relay.refuse_unreadable();
    END IF;
END $$;
