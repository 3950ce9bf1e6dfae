"""Apicurio Registry, in memory, for its Confluent-compatible API."""

from collections.abc import Sequence
from pathlib import Path
from urllib.request import urlopen

from stack import tools
from stack.kafka import QUICK_START
from stack.process import Server, free_port


class Registry(Server):
    def __init__(self) -> None:
        [self._jar] = Path(tools.classpath("registry")).parent.glob("*-runner.jar")
        super().__init__()
        self.port = free_port()
        self.url = f"http://127.0.0.1:{self.port}/apis/ccompat/v6"

    def command(self) -> Sequence[object]:
        address = ("-Dquarkus.http.host=127.0.0.1", f"-Dquarkus.http.port={self.port}")
        return [tools.java(), *QUICK_START, *address, "-jar", self._jar]

    def is_ready(self) -> bool:
        try:
            with urlopen(f"{self.url}/subjects", timeout=30):
                return True
        except OSError:
            return False
