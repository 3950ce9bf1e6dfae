"""Reads YAML into plain data, keeping each value as it was typed and each key's line."""

import re
from collections.abc import Mapping
from pathlib import Path

import yaml

from relay.errors import ConfigError

Place = tuple[str | int, ...]

_VARIABLE = re.compile(r"\$\$\{|\$\{(\w+)(?::-([^}]*))?\}|\$\{")
_QUOTING = 'A value that starts with *, { or @, or holds ": ", needs quotes: queue: "*", topic: "{queue}"'
_QUOTING += '. So does a variable between braces: {url: "${URL}"}'
_CONNECTION_STRING = re.compile(r"://|password\s*=")  # typed where a key belongs
_MOST_VALUES = 100_000  # aliases can make a small file expand without end


class Document:
    def __init__(self, path: Path | None, environment: Mapping[str, str]) -> None:
        self._path = path
        self._environment = environment
        self._lines: dict[Place, int] = {}
        self.data = self._read(path) if path else {}

    def error(self, place: Place, problem: str) -> ConfigError:
        """An error that names the file, the line and the key."""
        line = next((self._lines[place[:n]] for n in range(len(place), 0, -1) if place[:n] in self._lines), None)
        source = f"{self._path}, line {line}" if line else str(self._path or "configuration")
        shown = [part for part in place if not _CONNECTION_STRING.search(str(part))]
        key = "".join(f"[{part}]" if isinstance(part, int) else f".{part}" for part in shown).removeprefix(".")
        return ConfigError(": ".join(part for part in (source, key, problem) if part) + self._invisible())

    def _invisible(self) -> str:
        """Text pasted from a web page can hold a space that is not one, and the error that follows hides that."""
        before, found, _ = (self._path.read_bytes() if self._path else b"").partition("\u00a0".encode())
        return f". Line {len((before + b'.').splitlines())} has a non-breaking space: retype it" if found else ""

    def _read(self, path: Path) -> dict[str, object]:
        # Given bytes, PyYAML deals with byte order marks and UTF-16. Given a stream, it quotes no line of the file.
        try:
            with path.open("rb") as stream:
                root = yaml.compose(stream, yaml.SafeLoader)
            data = self._plain(root, ()) if root else {}
        except OSError as error:
            raise ConfigError(f"{path}: cannot be read: {error.strerror}") from None
        except yaml.MarkedYAMLError as error:
            mark = error.problem_mark
            place = f", line {mark.line + 1}, column {mark.column + 1}" if mark else ""
            problem = re.sub(r"alias '.*'", "alias", str(error.problem))  # an unquoted password can start with *
            advice = "Indent with spaces, not tabs" if "'\\t'" in problem else _QUOTING
            raise ConfigError(f"{path}{place}: not valid YAML: {problem}. {advice}{self._invisible()}") from None
        except yaml.YAMLError:
            raise ConfigError(f"{path}: not UTF-8 text, or holds a control character: save it as UTF-8") from None
        except RecursionError:
            raise ConfigError(f"{path}: an alias refers to itself") from None
        if not isinstance(data, dict | None):
            raise self.error((), "expected keys such as database, kafka and routes")
        return data or {}

    def _plain(self, node: yaml.Node, place: Place) -> object:
        self._lines.setdefault(place, node.start_mark.line + 1)
        if len(self._lines) > _MOST_VALUES:
            raise self.error((), f"more than {_MOST_VALUES} values")
        if isinstance(node, yaml.SequenceNode):
            return [self._plain(item, (*place, index)) for index, item in enumerate(node.value)]
        if isinstance(node, yaml.MappingNode):
            return self._mapping(node, place)
        if node.tag.endswith(":null") and place[-2:-1] != ("headers",):
            # An empty key counts as left out, but a database must not drop out unnoticed.
            return {} if place[:1] == ("databases",) and len(place) <= 2 else None
        # Substituting after parsing keeps a # or a newline in a password from changing the structure.
        return _VARIABLE.sub(lambda match: self._variable(match, place), node.value)

    def _mapping(self, node: yaml.MappingNode, place: Place) -> dict[str, object]:
        own: dict[str, object] = {}
        merged: dict[str, object] = {}
        for key, value in node.value:
            if not isinstance(key, yaml.ScalarNode):
                raise self.error(place, f"a key must be plain text. {_QUOTING}")
            here = (*place, key.value)
            self._lines[here] = key.start_mark.line + 1
            if key.value in own:
                raise self.error(here, "this key is given twice")
            if key.tag.endswith(":merge"):
                for source in value.value if isinstance(value, yaml.SequenceNode) else [value]:
                    if not isinstance(source, yaml.MappingNode):
                        raise self.error(here, "only a mapping can be merged")
                    merged = self._mapping(source, here) | merged
            else:
                own[key.value] = self._plain(value, here)
        return {key: value for key, value in (merged | own).items() if value is not None}

    def _variable(self, match: re.Match[str], place: Place) -> str:
        name, default = match.groups()
        if match[0] == "$${":
            return "${"
        if name is None:
            raise self.error(place, "write ${NAME} or ${NAME:-default}, or $${ for a literal ${")
        if default is not None:
            return self._environment.get(name) or default
        if name not in self._environment:
            raise self.error(place, f"the environment variable {name} is not set")
        return self._environment[name]
