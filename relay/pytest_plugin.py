"""The `outbox` fixture. pytest loads this in every project that has relay installed, so it imports the rest late."""

import os
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any

import pytest

if TYPE_CHECKING:
    from relay.testing import Outbox

_VARIABLE = "RELAY_TEST_DATABASE_URL"


@pytest.hookimpl(tryfirst=True)
def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    """pytest-django makes a test database only for tests that ask before they run. The others get the real one."""
    if _has_django(config):
        for item in items:
            if "outbox" in getattr(item, "fixturenames", ()) and not item.get_closest_marker("django_db"):
                item.add_marker("django_db")


@pytest.fixture
def outbox_url() -> str | None:
    """The database that `outbox` empties. Override it to name your own; without one, pytest-django's is used."""
    return os.environ.get(_VARIABLE)


@pytest.fixture
def outbox(request: pytest.FixtureRequest, outbox_url: str | None) -> Iterator[Outbox]:
    """An outbox with no messages, history or remembered ids. Declared queues and schedules stay."""
    import psycopg

    from relay.testing import Outbox

    if outbox_url:
        with psycopg.connect(outbox_url, autocommit=True) as connection:
            yield Outbox.prepared(connection)
    elif _has_django(request.config):
        yield Outbox.prepared(_django_test_connection(request))
    else:
        pytest.fail(f"the outbox fixture needs a database that it may empty: set {_VARIABLE}", pytrace=False)


def _has_django(config: pytest.Config) -> bool:
    return config.pluginmanager.hasplugin("django") and "DJANGO_SETTINGS_MODULE" in os.environ


def _django_test_connection(request: pytest.FixtureRequest) -> Any:
    from django.db import connection

    if not request.node.get_closest_marker("django_db"):  # as when the fixture is asked for in mid-test
        pytest.fail("the outbox fixture needs the test to have the mark django_db", pytrace=False)
    request.getfixturevalue("db")  # which is transactional_db if the test asks for that
    return connection
