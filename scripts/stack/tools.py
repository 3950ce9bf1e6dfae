"""Finds the programs and jars that the servers need, and fetches what is missing into a cache."""

import fcntl
import os
import re
import shutil
import subprocess
import sys
from collections.abc import Callable
from hashlib import sha256
from pathlib import Path

IS_ROOT = os.geteuid() == 0
# PostgreSQL refuses to run as root, so root's cache must be where another user can read it.
CACHE = Path("/var/cache" if IS_ROOT else os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache") / "outbox-relay"


def run(*command: object, **options: object) -> str:
    """Runs a program to its end. If it fails, the error holds what it printed."""
    done = subprocess.run([str(part) for part in command], capture_output=True, text=True, **options)  # type: ignore[call-overload]
    if done.returncode:
        raise RuntimeError(f"{command[0]} failed:\n{done.stdout[-3000:]}{done.stderr[-3000:]}")
    return str(done.stdout)


def _cached(name: str, fetch: Callable[[Path], object]) -> Path:
    folder, done = CACHE / name, CACHE / f"{name}.done"
    CACHE.mkdir(parents=True, exist_ok=True)
    with (CACHE / f"{name}.lock").open("w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)
        if not done.exists():
            print(f"Fetching {name} into {CACHE}", file=sys.stderr)
            shutil.rmtree(folder, ignore_errors=True)
            fetch(folder)
            done.touch()
    return folder


def conda(package: str) -> Path:
    """The bin folder of a conda-forge package."""
    manager = shutil.which("micromamba") or shutil.which("mamba") or shutil.which("conda")
    if not manager:
        raise SystemExit(f"{package} comes from conda-forge: install micromamba, then run this again")
    options = ("create", "--yes", "--override-channels", "--channel", "conda-forge")
    return (
        _cached(package.replace("=", "-"), lambda folder: run(manager, *options, "--prefix", folder, package)) / "bin"
    )


def debian(package: str, program: str) -> list[str]:
    """The command for a program of a Debian package. It is unpacked, not installed, so no service starts."""
    if found := shutil.which(Path(program).name) or shutil.which(program):
        return [found]
    if not shutil.which("apt-get"):
        raise SystemExit(f"Install {package}, then run this again")

    def unpack(folder: Path) -> None:
        (folder / "lists/partial").mkdir(parents=True)
        apt = ("apt-get", "-o", f"Dir::State::Lists={folder}/lists", "-o", f"Dir::Cache={folder}")
        run(*apt, "update")
        plan = run(*apt, "--simulate", "--no-install-recommends", "install", package)
        run(*apt, "download", package, *re.findall(r"^Inst (lib(?!js)\S+)", plan, re.MULTILINE), cwd=folder)
        for archive in folder.glob("*.deb"):
            run("dpkg", "--extract", archive, folder)

    root = _cached(package, unpack)
    libraries = ":".join(map(str, root.glob("**/lib/*-linux-gnu")))
    return ["env", f"LD_LIBRARY_PATH={libraries}", f"{root}{program}"]


def _install(debian_package: str, conda_package: str, find: Callable[[], Path | None]) -> Path:
    """The bin folder of something that the machine may have already."""
    if found := find():
        return found
    if any(map(shutil.which, ("micromamba", "mamba", "conda"))):
        return conda(conda_package)
    if IS_ROOT and shutil.which("apt-get"):
        run("apt-get", "update")
        run("apt-get", "install", "--yes", debian_package, env=os.environ | {"DEBIAN_FRONTEND": "noninteractive"})
        if found := find():
            return found
    raise SystemExit(
        f"Install {debian_package} (Debian: sudo apt-get install {debian_package}; conda-forge: {conda_package}), "
        "then run this again"
    )


def _folder_of(program: str) -> Path | None:
    found = shutil.which(program)
    return Path(found).resolve().parent if found else None


def postgres_bin(version: int | None = None) -> Path:
    def newest() -> Path | None:
        found = sorted(Path("/usr/lib/postgresql").glob("1[4-8]/bin/initdb"))
        return found[-1].parent if found else _folder_of("initdb")

    return conda(f"postgresql={version}") if version else _install("postgresql", "postgresql=18", newest)


def java() -> Path:
    def recent() -> Path | None:
        folder = _folder_of("java")
        release = re.search(r"(\d+)", run(folder / "java", "--version")) if folder else None
        return folder if release and int(release[1]) >= 25 else None

    return _install("openjdk-25-jdk-headless", "openjdk=25", recent) / "java"


def classpath(name: str) -> str:
    """The jars that poms/NAME.xml lists, from Maven Central. An archive among them is unpacked beside it."""
    pom = Path(__file__).parent / "poms" / f"{name}.xml"

    def fetch(folder: Path) -> None:
        maven = _install("maven", "maven", lambda: _folder_of("mvn")) / "mvn"
        goal = "org.apache.maven.plugins:maven-dependency-plugin:3.6.1:copy-dependencies"
        environment = os.environ | {"JAVA_HOME": str(java().resolve().parent.parent)}
        run(maven, "--batch-mode", "--quiet", "--file", pom, goal, f"-DoutputDirectory={folder}", env=environment)
        for archive in folder.glob("*.tar.gz"):
            run("tar", "--extract", "--file", archive, cwd=folder)

    return f"{_cached(f'{name}-{sha256(pom.read_bytes()).hexdigest()[:8]}', fetch)}/*"
