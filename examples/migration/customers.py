"""Moving the customers table to a new database while it is in use. `python customers.py` applies the stream.

1. Run CAPTURE on the old database, with `--via log` if you like. The application does not change.
2. Start a relay there, and this program against the new database.
3. `relay backfill customers` sends the rows that were there before.
4. Once the stream has caught up, switch the application to `write` on the new database.
"""

import os
from typing import Any

import relay

SCHEMA = "CREATE TABLE customers (id bigint PRIMARY KEY, name text NOT NULL, credit numeric NOT NULL)"
CAPTURE = "relay capture customers --queue customers --columns name,credit"
NEW_SCHEMA = f"""{SCHEMA};
SELECT relay.create_queue('customers.retry');
-- The new database's own versions start above any that the old one can have given.
CREATE SEQUENCE customer_versions START 4000000000000000000;
"""


def store(tx: Any, id: int, row: dict[str, Any] | None) -> None:
    if row is None:
        tx.execute("DELETE FROM customers WHERE id = %s", [id])
    else:
        tx.execute(
            "INSERT INTO customers VALUES (%(id)s, %(name)s, %(credit)s) "
            "ON CONFLICT (id) DO UPDATE SET name = excluded.name, credit = excluded.credit",
            {"id": id, **row},
        )


def write(tx: Any, id: int, row: dict[str, Any] | None) -> None:
    """The application's write after the switch. From here on, any event of the old database for this key is stale."""
    tx.execute("SELECT relay.is_newer('migration/customers', %s, nextval('customer_versions'))", [str(id)])
    store(tx, id, row)


def serve() -> None:
    kafka = {"bootstrap.servers": os.environ["KAFKA_BOOTSTRAP_SERVERS"], "group.instance.id": "migration"}
    inbox = relay.Inbox(os.environ["DATABASE_URL"], kafka, group="migration")

    @inbox.handler("customers", version=lambda message: message.headers["version"], retry_queue="customers.retry")
    def apply(tx: Any, message: relay.Message) -> None:
        store(tx, int(message.key or ""), message.payload)

    inbox.run()


if __name__ == "__main__":
    serve()
