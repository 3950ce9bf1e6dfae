"""The `outbox` fixture. pytest loads this in every project that has relay installed, so it imports the rest late."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from relay.testing import Outbox

_VARIABLE = "RELAY_TEST_DATABASE_URL"


@pytest.fixture
def outbox_url() -> str | None:
    """The database that `outbox` empties. Override it to name your own; without one, pytest-django's is used."""
    return os.environ.get(_VARIABLE)


@pytest.fixture
def outbox(request: pytest.FixtureRequest, outbox_url: str | None) -> Iterator["Outbox"]:
    """An outbox with no messages, history or remembered ids. Declared queues and schedules stay."""
    import psycopg

    from relay.testing import Outbox

    if outbox_url:
        with psycopg.connect(outbox_url, autocommit=True) as connection:
            yield Outbox.prepared(connection)
    elif request.config.pluginmanager.hasplugin("django") and "DJANGO_SETTINGS_MODULE" in os.environ:
        yield Outbox.prepared(_django_test_connection(request))
    else:
        pytest.fail(f"the outbox fixture needs a database that it may empty: set {_VARIABLE}", pytrace=False)


def _django_test_connection(request: pytest.FixtureRequest) -> Any:
    from django.db import connection

    request.getfixturevalue("db")  # which is transactional_db if the test asks for that
    return connection
