"""A server process in a scratch folder, which can be stopped, killed and frozen."""

import os
import pwd
import random
import shutil
import signal
import socket
import subprocess
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any, Self

import psutil

from stack.tools import IS_ROOT

# Options that run a program as an ordinary user, for those that refuse root.
UNPRIVILEGED: dict[str, Any] = (
    {"user": "nobody", "group": pwd.getpwnam("nobody").pw_gid, "extra_groups": []} if IS_ROOT else {}
)
_given: set[int] = set()
_MOST_SLOWDOWN = 4


def free_port() -> int:
    """A port below the range of outgoing connections, so none takes it while its server is down."""
    while True:
        port = random.SystemRandom().randrange(12000, 32000)
        with socket.socket() as probe, suppress(OSError):
            probe.bind(("127.0.0.1", port))
            if port not in _given:
                _given.add(port)
                return port


def wait_for[T](condition: Callable[[], T | None], what: str = "", timeout: float = 45, every: float = 0.05) -> T:
    """A long wait looks less often, which leaves the CPU to what it waits for."""
    started = time.monotonic()
    while not (result := condition()):
        if (waited := time.monotonic() - started) > timeout:
            raise TimeoutError(f"waited {timeout} s for {what or 'a condition'}")
        time.sleep(every * min(1 + waited, _MOST_SLOWDOWN))
    return result


def accepts(port: int) -> bool:
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", port)) == 0


class Server:
    stop_signal = signal.SIGTERM
    unprivileged = False

    def __init__(self) -> None:
        self.folder = Path(tempfile.mkdtemp(prefix=f"relay-{type(self).__name__.lower()}-"))
        if self.unprivileged and IS_ROOT:
            shutil.chown(self.folder, UNPRIVILEGED["user"])
        self.process: subprocess.Popen[bytes] | None = None
        self.environment: Mapping[str, str] = {}

    def command(self) -> Sequence[object]:
        raise NotImplementedError

    def is_ready(self) -> bool:
        return True

    def launch(self) -> Self:
        with (self.folder / "log").open("ab") as log:
            self.process = subprocess.Popen(
                [str(part) for part in self.command()],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=self.folder,
                env={**os.environ, **self.environment},
                start_new_session=True,  # Ctrl-C reaches the script, which then stops things in order
                **(UNPRIVILEGED if self.unprivileged else {}),
            )
        return self

    def wait_ready(self) -> Self:
        def ready() -> bool:
            if not self.is_running:
                raise RuntimeError(f"{type(self).__name__} exited:\n{self.log[-3000:]}")
            return self.is_ready()

        wait_for(ready, f"{type(self).__name__} to start", timeout=120)
        return self

    def start(self) -> Self:
        return self.launch().wait_ready()

    @property
    def is_running(self) -> bool:
        return self.process is not None and self.process.poll() is None

    @property
    def log(self) -> str:
        return (self.folder / "log").read_text(errors="replace")

    def processes(self) -> list[psutil.Process]:
        if not (self.process and self.is_running):
            return []
        parent = psutil.Process(self.process.pid)
        return [parent, *parent.children(recursive=True)]

    def cpu_seconds(self) -> float:
        total = 0.0
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                total += sum(process.cpu_times()[:4])
        return total

    def peak_mib(self) -> float:
        status = Path(f"/proc/{self.processes()[0].pid}/status").read_text()
        return int(status.partition("VmHWM:")[2].split()[0]) / 1024

    def signal(self, number: int) -> None:
        for process in self.processes():
            with suppress(psutil.NoSuchProcess):
                process.send_signal(number)

    def freeze(self) -> None:
        for _ in range(2):  # again for a child born during the first pass
            self.signal(signal.SIGSTOP)

    def thaw(self) -> None:
        self.signal(signal.SIGCONT)

    def kill(self) -> None:
        self.freeze()
        victims = self.processes()
        self.signal(signal.SIGKILL)
        if self.process:
            self.process.wait()
        wait_for(lambda: not any(map(_is_alive, victims)), "killed processes to end")

    def stop(self, timeout: float = 30) -> int | None:
        """Returns the exit code."""
        if self.process is None:
            return None
        self.thaw()
        self.process.send_signal(self.stop_signal)
        return self.process.wait(timeout)

    def close(self) -> None:
        self.kill()
        shutil.rmtree(self.folder, ignore_errors=True)

    def __enter__(self) -> Self:
        try:
            return self.start()
        except BaseException:
            self.close()
            raise

    def __exit__(self, *_: object) -> None:
        self.close()


def _is_alive(process: psutil.Process) -> bool:
    try:
        return bool(process.status() != psutil.STATUS_ZOMBIE)
    except psutil.NoSuchProcess:
        return False


class Program(Server):
    """Any command, ready when its port answers."""

    def __init__(self, *command: object, port: int | None = None, **environment: str) -> None:
        super().__init__()
        self._command, self.port, self.environment = command, port, environment

    def command(self) -> Sequence[object]:
        return self._command

    def is_ready(self) -> bool:
        return self.port is None or accepts(self.port)


def exit_on_sigterm() -> None:
    """Lets a script's `with` blocks stop their servers when it is terminated."""
    for number in (signal.SIGTERM, signal.SIGHUP):
        signal.signal(number, signal.default_int_handler)
