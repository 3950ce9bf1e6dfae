"""A transactional outbox for PostgreSQL and Kafka: at least once, in order per key."""

from importlib import import_module
from typing import TYPE_CHECKING

from relay.client.sending import acancel, asend, asend_many, cancel, send, send_many
from relay.errors import (
    ConfigError,
    HandlerTimeoutError,
    LeaseLostError,
    MessageError,
    RelayError,
    SchemaError,
    TransactionError,
)
from relay.message import Message, Outgoing

if TYPE_CHECKING:
    from relay.receivers.inbox import Inbox
    from relay.receivers.leases import LeasedMessage
    from relay.receivers.records import InboxMessage
    from relay.receivers.worker import Worker

__all__ = [
    "ConfigError",
    "HandlerTimeoutError",
    "Inbox",
    "InboxMessage",
    "LeaseLostError",
    "LeasedMessage",
    "Message",
    "MessageError",
    "Outgoing",
    "RelayError",
    "SchemaError",
    "TransactionError",
    "Worker",
    "acancel",
    "asend",
    "asend_many",
    "cancel",
    "send",
    "send_many",
]

# Loaded on first use, so an application that only sends imports no driver that it did not choose.
_LAZY = {"Inbox": "inbox", "InboxMessage": "records", "LeasedMessage": "leases", "Worker": "worker"}

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name in _LAZY:
            return getattr(import_module(f"relay.receivers.{_LAZY[name]}"), name)
        if name == "testing":
            return import_module("relay.testing")
        raise AttributeError(f"module 'relay' has no attribute {name!r}")
