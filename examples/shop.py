"""A small shop. Each order and its message are one transaction, so they commit or vanish together."""

import os
from decimal import Decimal

import psycopg

import relay

ORDERS = [("ada", "19.90"), ("bo", "250.00"), ("ada", "5.25"), ("cy", "42.00"), ("cy", "999.99")]
CARD_LIMIT = 100

with psycopg.connect(os.environ["DATABASE_URL"], autocommit=True) as conn:
    conn.execute("CREATE TABLE IF NOT EXISTS orders (id serial PRIMARY KEY, customer text, total numeric)")
    for customer, price in ORDERS:
        total = Decimal(price)
        with conn.transaction():
            [(order,)] = conn.execute("INSERT INTO orders VALUES (DEFAULT, %s, %s) RETURNING id", (customer, total))
            relay.send(conn, "orders", {"event": "placed", "order": order, "total": total}, key=customer)
            if total > CARD_LIMIT:
                print(f"shop: order {order} of {customer} is declined and rolled back", flush=True)
                raise psycopg.Rollback
            print(f"shop: order {order} of {customer} is placed", flush=True)

    with conn.transaction():
        relay.send(conn, "orders", {"event": "review_requested"}, key="ada", delay=2)
    print("shop: a review request for ada is scheduled in 2 seconds", flush=True)
