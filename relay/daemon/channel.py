"""One routed queue inside a relay: its route, its lanes and its backlog."""

from confluent_kafka import murmur2

from relay.config.model import Route
from relay.daemon.ordering import Backlog
from relay.daemon.records import Records
from relay.kafka.cluster import Topic

PAGE_ROWS = 5000
PAGE_BYTES = 2 * 2**20


class Channel:
    def __init__(self, queue: str, route: Route, batch_limit: int) -> None:
        self.queue = queue
        self.route = route
        self.topic = route.topic_for(queue)
        self.records = Records(route, queue)
        self.backlog = Backlog(murmur2, batch_limit, self.records.overhead)
        self.lanes = 0
        self.page_rows = PAGE_ROWS  # fewer where rows are large, so that a fetch reads little that it cannot return
        self.is_closed = False  # paused, or now a pull queue
        self.locked: set[int] = set()  # acknowledged, but an application's transaction has the rows locked
        self._old_lanes = 0
        self._leaving: set[int] = set()

    @property
    def is_served(self) -> bool:
        return bool(self.lanes) and not self.is_closed

    def set_lanes(self, lanes: int) -> None:
        if lanes != self.lanes:
            self._old_lanes, self.lanes = self.busy_lanes(), lanes
            self.backlog.restart()
            self._leaving = set(self.backlog.taken)

    def busy_lanes(self) -> int:
        """A lane given up stays busy until what was sent under it is settled; else its next owner would repeat that."""
        if self._leaving:
            self._leaving = (self._leaving & self.backlog.taken) - self.locked
        return self.lanes | (self._old_lanes if self._leaving else 0)

    def follow(self, known: Topic) -> bool:
        """Adopts the topic's partitions. False while batches sent under the old count are still in flight."""
        backlog = self.backlog
        backlog.offline = known.offline
        if known.partitions and known.partitions != backlog.partitions:
            if backlog.in_flight:
                return False
            backlog.partitions = known.partitions
            backlog.restart()
        return True
