"""Keeps the database's note of each queue's topic fresh while the queue is idle. The commands rely on that note."""

from collections.abc import Callable

from relay.config.model import Config, Route, topic_problem
from relay.kafka.topic import Settings, mode_of
from relay.store import membership
from relay.store.membership import Destination
from relay.store.queries import Caller

_QUEUES_AT_A_TIME = 200
_WAIT_FOR_ANSWERS = 0.5
_REST, _REST_AMONG_MANY = 3, 10


class Survey:
    """`settings_of` asks Kafka in the background, and gives its last answer."""

    def __init__(self, config: Config, settings_of: Callable[[str], Settings | None]) -> None:
        self._config = config
        self._settings_of = settings_of
        self._after = ""
        self._asked: dict[str, Route] | None = None

    def step(self, caller: Caller) -> float:
        """Asks about some queues, or notes the answers. Returns the seconds until the next step."""
        if self._asked is None:
            queues = membership.used_queues(caller, self._after, _QUEUES_AT_A_TIME)
            self._after = queues[-1] if len(queues) == _QUEUES_AT_A_TIME else ""
            routes = {queue: route for queue in queues if (route := self._config.route_for(queue))}
            self._asked = {queue: route for queue, route in routes.items() if not topic_problem(route.topic_for(queue))}
            self._destinations()
            return _WAIT_FOR_ANSWERS
        if destinations := self._destinations():
            membership.note_destinations(caller, destinations)
        self._asked = None
        rest = _REST_AMONG_MANY if self._config.name else _REST
        return _WAIT_FOR_ANSWERS if self._after else rest

    def _destinations(self) -> list[Destination]:
        found = []
        for queue, route in (self._asked or {}).items():
            if settings := self._settings_of(topic := route.topic_for(queue)):
                found.append(Destination(queue, topic, *mode_of(route.delivery, topic, settings)))
        return found
