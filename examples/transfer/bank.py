"""A bank with a database of its own. `python bank.py NAME` runs its consumer; `request` starts a transfer.

There is no timeout on purpose. A late answer may yet say "credited", so only a refusal can give the money back.
"""

import os
import sys
from decimal import Decimal
from typing import Any

import relay


def request(tx: Any, bank: str, request_id: str, payer: int, to_bank: str, payee: int, amount: Decimal) -> None:
    """Books the transfer, debits the payer and sends the event, in one transaction. A repeat does nothing."""
    book = "INSERT INTO transfers VALUES (%s, %s, %s, 'in_progress') ON CONFLICT DO NOTHING RETURNING amount"
    for (booked,) in tx.execute(book, [request_id, payer, amount]).fetchall():
        debit = "UPDATE accounts SET balance = balance - %s WHERE id = %s AND is_open AND balance >= %s"
        if tx.execute(debit, [booked, payer, booked]).rowcount:
            event = {"request_id": request_id, "from_bank": bank, "payee": payee, "amount": booked}
            relay.send(tx, f"{to_bank}.requests", event, key=payee)
        else:
            tx.execute("UPDATE transfers SET status = 'declined' WHERE request_id = %s", [request_id])


def serve(bank: str) -> None:
    kafka = {"bootstrap.servers": os.environ["KAFKA_BOOTSTRAP_SERVERS"], "group.instance.id": bank}
    inbox = relay.Inbox(os.environ["DATABASE_URL"], kafka, group=bank)

    @inbox.handler(f"{bank}.requests", dedupe=lambda m: f"{m.payload['from_bank']}/{m.payload['request_id']}")
    def credit(tx: Any, message: relay.Message) -> None:
        event = message.payload
        pay = "UPDATE accounts SET balance = balance + %(amount)s WHERE id = %(payee)s AND is_open"
        event["accepted"] = tx.execute(pay, event).rowcount == 1
        tx.execute(
            "INSERT INTO credits VALUES (%(from_bank)s, %(request_id)s, %(payee)s, %(amount)s, %(accepted)s)", event
        )
        answer = {"request_id": event["request_id"], "event": "credited" if event["accepted"] else "reversal"}
        relay.send(tx, f"{event['from_bank']}.answers", answer, key=event["request_id"])

    @inbox.handler(f"{bank}.answers")
    def settle(tx: Any, message: relay.Message) -> None:
        status = {"credited": "completed", "reversal": "refunded"}[message.payload["event"]]
        close = (
            "UPDATE transfers SET status = %s WHERE request_id = %s AND status = 'in_progress' RETURNING amount, payer"
        )
        transfer = tx.execute(close, [status, message.payload["request_id"]]).fetchone()
        if transfer and status == "refunded":
            tx.execute("UPDATE accounts SET balance = balance + %s WHERE id = %s", transfer)

    inbox.run()


if __name__ == "__main__":
    serve(sys.argv[1])
