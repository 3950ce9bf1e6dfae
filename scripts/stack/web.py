"""A `relay web` process."""

import re
import sys

from stack.process import Program, free_port


class Web(Program):
    def __init__(self, *options: str, **environment: str) -> None:
        port = free_port()
        self.url = f"http://127.0.0.1:{port}/"
        command = (sys.executable, "-m", "relay", "web", "--listen", f"127.0.0.1:{port}", *options)
        super().__init__(*command, port=port, **{"RELAY_WEB_TOKEN": ""} | environment)

    def is_ready(self) -> bool:
        return "web.started" in self.log

    @property
    def sign_in_link(self) -> str:
        return str(re.findall(r"Sign in at (\S+)", self.log)[-1])
