"""Secrets kept in files. Callers read them anew for each connection, so they can be rotated."""

from pathlib import Path

from relay.errors import SecretError


def read_secret(path: str | Path) -> str:
    try:
        return Path(path).read_text("utf-8-sig", "replace").rstrip("\r\n")
    except OSError as error:
        raise SecretError(f"the secret file {path} cannot be read: {error.strerror}") from None
