"""A topic with its handler, and how its duplicates and stale events are known. No I/O."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from datetime import datetime
from decimal import Decimal
from typing import Any

from relay import keys
from relay.errors import MessageError
from relay.message import Message
from relay.receivers import records
from relay.receivers.errors import loggable
from relay.receivers.handler import Handler
from relay.receivers.job import Claim
from relay.store.queries import as_json

Version = int | float | Decimal | datetime | str


@dataclass
class Subscription:
    group: str
    scope: str
    handler: Handler
    dedupe: Callable[[Any], object] | None
    version: Callable[[Any], Version] | None
    keep: float
    retry_queue: str | None
    max_attempts: int

    def claim(self, messages: Sequence[Message]) -> Claim:
        return Claim(as_json([self.identify(message) for message in messages]), self.keep)

    def claim_kept(self, messages: Sequence[Message]) -> Claim:
        return self.claim([self.restore(message) for message in messages])

    def restore(self, kept: Message) -> Message:
        return records.restore(self.scope, kept)

    def identify(self, message: Message) -> tuple[str, str, str | None, str | None, str | None]:
        """The scope, id, key, version and former key."""
        records.require_readable(message)
        try:
            identity = self.dedupe(message) if self.dedupe else message.id
            version = self.version(message) if self.version else None
        except MessageError:
            raise
        except Exception as error:
            raise MessageError(f"dedupe= or version= raised {loggable(error)}") from error
        if identity is None or identity == "":
            raise MessageError("the record has no id header to deduplicate on: give the handler dedupe=, or fix it")
        if self.version and (version is None or message.key is None):
            raise MessageError("version= needs a record with a key and a version")
        if isinstance(version, datetime) and version.utcoffset() is None:
            raise MessageError("version= returned a naive datetime: give it a time zone")
        if version is None or message.key_bytes is None:
            return self.scope, _storable(identity), None, None, None
        key, former_key = keys.version_keys(message.key_bytes)
        return self.scope, _storable(identity), key, _storable(version), former_key


def _storable(value: object) -> str:
    return str(value).replace("\0", "\\x00").encode(errors="backslashreplace").decode()
