"""The queues that a relay has open, and its share of each. No I/O."""

from collections.abc import Callable, Collection, Mapping, Sequence
from uuid import UUID

from confluent_kafka import murmur2

from relay.config.model import Config, Route
from relay.delivery.buffer import Buffer
from relay.delivery.lanes import Lanes, share
from relay.delivery.records import Records
from relay.kafka.topic import Mode, Topic, mode_of
from relay.store.membership import Claim, Destination, Member
from relay.store.reading import SEQ, Page

MOST_QUEUES = 50_000  # further ones wait until some have emptied
_BATCH_HEADER = 100  # Kafka counts it toward a topic's limit


def batch_limit_for(topic: Topic, own_limit: int) -> int:
    most = topic.settings.most_bytes
    return own_limit if most is None else min(own_limit, most - _BATCH_HEADER)


class Queue:
    def __init__(self, name: str, route: Route, batch_limit: int) -> None:
        self.name = name
        self.route = route
        self.topic = route.topic_for(name)
        self.records = Records(route, name)
        self.buffer = Buffer(murmur2, batch_limit, self.records.overhead)
        self.lanes = Lanes()
        self.mode: Mode | None = None  # until its topic has been found
        self.unreadable: frozenset[int] = frozenset()  # messages that must fail without being sent
        self._sent_on_old_lanes: frozenset[int] = frozenset()

    def note_unreadable(self, page: Page) -> None:
        if self.unreadable or page.unreadable:
            still = (self.unreadable & self.buffer.in_hand).difference(row[SEQ] for row in page.rows)
            self.unreadable = still.union(page.unreadable)

    def want_lanes(self, lanes: int) -> None:
        before = self.lanes.usable
        self.lanes.want(lanes)
        self._follow_lanes(before)

    def claim(self) -> Claim:
        self._sent_on_old_lanes &= self.buffer.in_hand
        return self.lanes.claim(self.name, is_finishing=bool(self._sent_on_old_lanes))

    def grant(self, claim: Claim, granted: int) -> None:
        before = self.lanes.usable
        self.lanes.grant(claim, granted)
        self._follow_lanes(before)

    def _follow_lanes(self, before: int) -> None:
        if self.lanes.usable != before:
            self.buffer.restart()
        if before & ~self.lanes.usable:
            self._sent_on_old_lanes = frozenset(self.buffer.in_hand)


class Queues:
    """A queue opens when it is found to have rows, and closes after it has been idle. One that a route names stays."""

    def __init__(self, config: Config, me: UUID, batch_limit: int) -> None:
        self._config = config
        self._me = me
        self._batch_limit = batch_limit
        self._members: Sequence[Member] = ()
        self._named = [route.queue for route in config.routes if not route.is_glob]
        self._unrouted: set[str] = set()
        self._unbalanced: dict[str, Queue] = {}
        self._without_topic: dict[str, Queue] = {}
        self._new_modes: dict[str, Destination] = {}
        self._closing: set[str] = set()
        self._used: set[str] = set()
        self._with_rows: dict[str, Queue] = {}
        self.open: dict[str, Queue] = {}  # in the order of their next turns to be read
        self.is_overflowing = False
        self.in_doubt: Collection[str] = ()  # they wait for the outcome of a transaction of a relay that has gone
        for name in self._named:
            self._open(name)

    def __len__(self) -> int:
        return len(self.open) + len(self._unrouted)

    def served(self) -> list[Queue]:
        return [queue for queue in self.open.values() if queue.lanes.usable and queue.name not in self._without_topic]

    @property
    def is_looking_up(self) -> bool:
        return bool(self._without_topic)

    def with_waiting_rows(self) -> list[Queue]:
        self._with_rows = {name: queue for name, queue in self._with_rows.items() if queue.buffer.waiting}
        return list(self._with_rows.values())

    def note_rows(self, queue: Queue) -> None:
        """Call it whenever a buffer may have gained waiting rows."""
        self._with_rows[queue.name] = queue
        self._used.add(queue.name)

    def note_sent(self, queue: Queue) -> None:
        """In the next round, the others on its topic come first."""
        self._with_rows[queue.name] = self._with_rows.pop(queue.name)

    def look_up_topics(self, look_up: Callable[[str], Topic | None]) -> None:
        """A queue is not read before its topic is known, since its rows could only wait, and crowd others out."""
        for queue in list(self._without_topic.values()):
            if topic := look_up(queue.topic):
                del self._without_topic[queue.name]
                self.follow_topic(queue, topic)

    def follow_topic(self, queue: Queue, topic: Topic) -> bool:
        """Adopts what is known of the queue's topic. False if nothing can be sent yet."""
        if not topic.failure and (mode := mode_of(queue.route.delivery, queue.topic, topic.settings)) != queue.mode:
            queue.mode = mode
            self._new_modes[queue.name] = Destination(queue.name, queue.topic, *mode)
        return queue.buffer.follow_topic(topic.partitions, topic.offline, self.batch_limit_for(topic))

    def batch_limit_for(self, topic: Topic) -> int:
        return batch_limit_for(topic, self._batch_limit)

    def take_new_modes(self) -> list[Destination]:
        modes, self._new_modes = self._new_modes, {}
        return list(modes.values())

    def end_turn(self, queue: Queue) -> None:
        self.open[queue.name] = self.open.pop(queue.name)

    # Opening and closing.

    def known(self, leaving_out: Collection[str]) -> list[str]:
        return [name for name in (*self.open, *self._unrouted) if name not in leaving_out]

    def take_idle(self) -> set[str]:
        """The queues that have had no message since the last call."""
        used, self._used = self._used.union(self._named), set()
        idle = {name for name, queue in self.open.items() if not (queue.buffer.in_hand or queue.buffer.holds)}
        return (idle | self._unrouted) - used

    def absorb_search(self, found: Sequence[str], idle: set[str], is_overflowing: bool) -> None:
        """Opens the queues that were found, and closes those of the idle that were not."""
        self.is_overflowing = is_overflowing
        for name in idle.difference(found):
            self._unrouted.discard(name)
            if name in self.open:
                self._closing.add(name)
                self._reshare(self.open[name])
        for name in found:
            if name not in self.open:
                self._open(name)

    def _open(self, name: str) -> None:
        if route := self._config.route_for(name):
            self.open[name] = Queue(name, route, self._batch_limit)
            self._without_topic[name] = self.open[name]
            self._used.add(name)
            self._reshare(self.open[name])
        else:
            self._unrouted.add(name)

    # Sharing.

    @property
    def is_balanced(self) -> bool:
        return not self._unbalanced

    def follow_members(self, members: Sequence[Member]) -> None:
        if members != self._members:
            self._members = members
            for queue in self.open.values():
                self._reshare(queue)

    def claims(self) -> list[Claim]:
        return [queue.claim() for queue in self._unbalanced.values()]

    def absorb_grants(self, claims: Sequence[Claim], granted: Mapping[str, int]) -> None:
        for claim in claims:
            queue = self.open[claim.queue]
            queue.grant(claim, granted.get(claim.queue, 0))
            if queue.lanes.is_balanced:
                del self._unbalanced[queue.name]
                if queue.name in self._closing:
                    self._closing.remove(queue.name)
                    del self.open[queue.name]
                    self._without_topic.pop(queue.name, None)

    def _reshare(self, queue: Queue) -> None:
        is_closing = queue.name in self._closing
        queue.want_lanes(0 if is_closing else share(self._me, self._members, queue.name))
        if is_closing or not queue.lanes.is_balanced:
            self._unbalanced[queue.name] = queue
