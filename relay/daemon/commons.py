"""What the services of one process have in common."""

import threading
from dataclasses import dataclass, field
from uuid import UUID

from relay.delivery.room import Room
from relay.kafka.topics import Topics


@dataclass(frozen=True)
class Commons:
    topics: Topics
    room: Room | None = None  # with `databases`
    names: dict[UUID, str] = field(default_factory=dict)  # of the database that each of its members has joined
    joining: threading.Lock = field(default_factory=threading.Lock)  # for `names`
