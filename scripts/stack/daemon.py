"""A `relay run` process."""

import sys
from collections.abc import Mapping, Sequence

import yaml

from stack.process import Server


class Relay(Server):
    """Given URLs by name, it serves them as `databases`."""

    def __init__(
        self,
        url: str | Mapping[str, str],
        bootstrap: str,
        *routes: str | Mapping[str, object],
        kafka: Mapping[str, str] = {},
        environment: Mapping[str, str] = {},
        **settings: object,
    ) -> None:
        super().__init__()
        self.environment = environment
        self.config = self.folder / "relay.yaml"
        where = {"database": {"url": url}} if isinstance(url, str) else {"databases": _databases(url)}
        self.settings = {**where, "kafka": {"bootstrap.servers": bootstrap, **kafka}, **settings}
        self.set_routes(*routes)

    def set_routes(self, *routes: str | Mapping[str, object]) -> None:
        self._routes = [{"queue": route} if isinstance(route, str) else route for route in routes or ["*"]]
        self._write()

    def set_databases(self, urls: Mapping[str, str]) -> None:
        self.settings["databases"] = _databases(urls)
        self._write()

    def _write(self) -> None:
        self.config.write_text(yaml.safe_dump(self.settings | {"routes": self._routes}, sort_keys=False))

    def command(self) -> Sequence[object]:
        return [sys.executable, "-m", "relay", "run", "--config", self.config]

    def is_ready(self) -> bool:
        return "relay.started" in self.log


def _databases(urls: Mapping[str, str]) -> dict[str, dict[str, str]]:
    return {name: {"url": url} for name, url in urls.items()}
