"""A `relay run` process."""

import sys
from collections.abc import Mapping, Sequence

import yaml

from stack.process import Server


class Relay(Server):
    def __init__(
        self,
        url: str,
        bootstrap: str,
        *routes: str | Mapping[str, object],
        kafka: Mapping[str, str] = {},
        environment: Mapping[str, str] = {},
        **settings: object,
    ) -> None:
        super().__init__()
        self.environment = environment
        self.config = self.folder / "relay.yaml"
        self.settings = {"database": {"url": url}, "kafka": {"bootstrap.servers": bootstrap, **kafka}, **settings}
        self.set_routes(*routes)

    def set_routes(self, *routes: str | Mapping[str, object]) -> None:
        listed = [{"queue": route} if isinstance(route, str) else route for route in routes or ["*"]]
        self.config.write_text(yaml.safe_dump(self.settings | {"routes": listed}, sort_keys=False))

    def command(self) -> Sequence[object]:
        return [sys.executable, "-m", "relay", "run", "--config", self.config]

    def is_ready(self) -> bool:
        return "relay.started" in self.log
