"""The producer's properties: those that the promises rest on, the defaults, and secrets read from files."""

import re
import time
from collections.abc import Mapping
from difflib import get_close_matches
from importlib.util import find_spec
from typing import Any

from confluent_kafka import KafkaException, Producer
from confluent_kafka.admin import AdminClient

from relay.config.secrets import read_secret
from relay.errors import SecretError

# The relay's own properties.
PASSWORD_FILE = "sasl.password.file"
TOKEN_FILE = "sasl.oauthbearer.token.file"
MSK_REGION = "aws.msk.iam.region"
ID_PREFIX = "transactional.id.prefix"

_EXTENSIONS = "sasl.oauthbearer.extensions"  # librdkafka sends them only with a token that it has fetched itself
_EXTENSION = re.compile(r"(?!auth=)[A-Za-z]+=[ -~]+")
_TOKEN_READ_EVERY = 5  # its lifetime is unknown

_ONE_BATCH = "the relay forms and times its own batches, one in flight per partition, to keep each key in order"
_OWN_RETRIES = "the relay retries by itself, in order; set retry on the route"
_JAVA = "the relay always picks the partition that the Java client would"

# Each property, the value that it must have (None: not given at all), and why.
_FIXED: dict[str, tuple[str | None, str]] = {
    "acks": ("all", "a message leaves the outbox only once every in-sync replica has it"),
    "enable.idempotence": ("false", "with it, one rejected batch stalls every partition; set delivery on the route"),
    "transactional.id": (None, f"the relay names its own; set delivery on the route, and {ID_PREFIX} if need be"),
    "transaction.timeout.ms": (None, "the relay keeps it as short as its transactions allow"),
    "enable.gapless.guarantee": (None, _ONE_BATCH),
    "linger.ms": ("900000", _ONE_BATCH),
    "batch.num.messages": ("1000000", _ONE_BATCH),
    "queue.buffering.max.messages": ("0", _ONE_BATCH),
    "queue.buffering.max.kbytes": ("2097151", _ONE_BATCH),
    "queue.buffering.backpressure.threshold": ("1000000", _ONE_BATCH),
    "retries": ("0", _OWN_RETRIES),
    "message.timeout.ms": ("0", _OWN_RETRIES),
    "delivery.report.only.error": (None, "each message is recorded on its own report"),
    "partitioner": ("murmur2_random", _JAVA),
    "default.topic.config": (None, "give topic properties directly"),
}
_ALIASES = {
    "request.required.acks": "acks",
    "queue.buffering.max.ms": "linger.ms",
    "message.send.max.retries": "retries",
    "delivery.timeout.ms": "message.timeout.ms",
}
_SYNONYMS = {"-1": "all", "murmur2": "murmur2_random"}
_DEFAULTS = {
    "client.id": "outbox-relay",
    "allow.auto.create.topics": "false",
    "message.max.bytes": str(17 * 2**20),
    "batch.size": "1000000",
    "request.timeout.ms": "10000",
    "socket.timeout.ms": "12000",
    "socket.keepalive.enable": "true",
    "reconnect.backoff.max.ms": "2000",
    ID_PREFIX: "outbox-relay.",
    "log_level": "0",  # the relay reports the same failures itself, without repeating them every second
}
_LONGEST_SOCKET_TIMEOUT_MS = 300_000
_READ_AS_NUMBERS = ("batch.size", "message.max.bytes", "socket.timeout.ms")
_COMMON = [
    *("bootstrap.servers", "security.protocol", "compression.type", "sasl.mechanism", "sasl.username", "sasl.password"),
    *("ssl.ca.location", "ssl.certificate.location", "ssl.key.location", "ssl.key.password"),
    *(PASSWORD_FILE, TOKEN_FILE, MSK_REGION, *_DEFAULTS, *_FIXED),
]


def problem(properties: Mapping[str, str]) -> tuple[str, str] | None:
    """The first property that is wrong, and what is wrong with it."""
    for name, value in properties.items():
        plain = name.removeprefix("topic.")
        if fixed := _FIXED.get(_ALIASES.get(plain, plain)):
            if _SYNONYMS.get(value.lower(), value.lower()) != fixed[0]:
                return name, f"cannot be changed: {fixed[1]}"
        elif name in _READ_AS_NUMBERS and not value.isdecimal():
            return name, f"{value!r} is not a whole number"
        elif name == PASSWORD_FILE and "sasl.username" not in properties:
            return name, "needs sasl.username as well"
        elif name == ID_PREFIX and not re.fullmatch(r"[\w.-]{1,100}", value, re.ASCII):
            return name, f"{value!r} must be 1 to 100 letters, digits, dots, dashes and underscores"
        elif name == _EXTENSIONS and TOKEN_FILE in properties and not all(map(_EXTENSION.fullmatch, _listed(value))):
            return name, "write name=value pairs with commas between them. A name has only letters, and is not auth"
        elif name in (PASSWORD_FILE, TOKEN_FILE) and (unreadable := _file_problem(name, value)):
            return name, unreadable
        elif name == MSK_REGION and not find_spec("aws_msk_iam_sasl_signer"):
            return name, "needs AWS's signer: install outbox-relay with the msk extra"
    if "bootstrap.servers" not in properties and (
        typo := get_close_matches("bootstrap.servers", properties, n=1, cutoff=0.7)
    ):
        return typo[0], "unknown property. Did you mean 'bootstrap.servers'?"
    if not properties.get("bootstrap.servers", "").strip():
        return "bootstrap.servers", "required: set it here or as RELAY_KAFKA_BOOTSTRAP_SERVERS"
    try:
        # Only librdkafka knows all of its properties. Without brokers or a token callback it contacts nobody.
        trial = producer_settings(properties) | {"bootstrap.servers": ""}
        trial["socket.timeout.ms"] = client_settings(properties)["socket.timeout.ms"]
        trial.pop("oauth_cb", None)
        Producer(trial)
    except (KafkaException, TypeError, ValueError) as error:
        text = error.args[0].str() if isinstance(error, KafkaException) else str(error)
        # It may use another spelling of the name, but it quotes the value.
        suspects = [name for name, value in properties.items() if name in text or f'"{value}"' in text]
        name = max(suspects, key=len, default="properties")
        if "No such configuration property" in text:
            nearest = get_close_matches(name, _COMMON, n=1)
            return name, f"unknown property. Did you mean {nearest[0]!r}?" if nearest else "unknown property"
        return name, text
    return None


def _file_problem(name: str, path: str) -> str | None:
    try:
        (_read_token if name == TOKEN_FILE else read_secret)(path)
    except SecretError as error:
        return str(error)
    return None


def _read_token(path: str) -> str:
    if not (token := read_secret(path)):
        raise SecretError(f"the token file {path} is empty")
    return token


def _listed(text: str) -> list[str]:
    return [item.strip() for item in text.split(",") if item.strip()]


def producer_settings(properties: Mapping[str, str]) -> dict[str, Any]:
    settings = client_settings(properties)
    settings |= {name: value for name, (value, _) in _FIXED.items() if value is not None}
    settings["batch.size"] = settings["message.max.bytes"]  # the relay cuts batches itself; see batch_limit
    # librdkafka would count the time that a request waits behind others, so the relay keeps this clock itself.
    settings["socket.timeout.ms"] = str(_LONGEST_SOCKET_TIMEOUT_MS)
    return settings


def transactional_settings(properties: Mapping[str, str], transactional_id: str, timeout: float) -> dict[str, Any]:
    timeout_ms = round(1000 * timeout)
    return producer_settings(properties) | {
        "transactional.id": transactional_id,
        "transaction.timeout.ms": timeout_ms,
        # Transactions force these.
        "enable.idempotence": True,
        "max.in.flight.requests.per.connection": 5,
        "queue.buffering.backpressure.threshold": 1,
        "message.timeout.ms": timeout_ms,
        "socket.timeout.ms": timeout_ms,
        "linger.ms": timeout_ms - 1,
        # A transaction's first request is often refused while the last one is being completed, which takes moments.
        # Doubling from there, a produce is given up on after about a second.
        "retry.backoff.ms": 1,
        "retry.backoff.max.ms": 250,
        "retries": 11,
        # Once all its connections have dropped, librdkafka would forget the brokers, and wait for ever for the one
        # that it knew as the group's coordinator. Any such wait also ends when an idle connection is closed.
        "metadata.recovery.strategy": "none",
        "connections.max.idle.ms": 60_000,
    }


def client_settings(properties: Mapping[str, str]) -> dict[str, Any]:
    """The user's properties over the defaults, with the relay's own turned into librdkafka's."""
    settings: dict[str, Any] = _DEFAULTS | dict(properties)
    del settings[ID_PREFIX]
    if path := settings.pop(PASSWORD_FILE, None):
        settings["sasl.password"] = read_secret(path)
    if token_file := settings.pop(TOKEN_FILE, None):
        _read_token(token_file)  # a client whose callback fails would wait, and then say only that it has no token
        extensions = dict(pair.split("=", 1) for pair in _listed(settings.pop(_EXTENSIONS, "")))
        settings["oauth_cb"] = lambda _: (_read_token(token_file), time.time() + _TOKEN_READ_EVERY, "", extensions)
        settings.setdefault("sasl.mechanisms", "OAUTHBEARER")
    if region := settings.pop(MSK_REGION, None):
        settings["oauth_cb"] = lambda _: msk_token(region)
        settings.setdefault("sasl.mechanisms", "OAUTHBEARER")
        settings.setdefault("security.protocol", "SASL_SSL")
    return settings


def batch_limit(properties: Mapping[str, str]) -> int:
    """The most bytes to hand over for one partition, with room to spare so that librdkafka never splits them."""
    settings = _DEFAULTS | dict(properties)
    return min(int(settings["batch.size"]), int(settings["message.max.bytes"])) - 200


def renew_password(client: Producer | AdminClient, properties: Mapping[str, str]) -> None:
    """Reads the password file again, for the client's next connection. Raises if that or the token file is gone."""
    if path := properties.get(TOKEN_FILE):
        _read_token(path)
    if path := properties.get(PASSWORD_FILE):
        client.set_sasl_credentials(properties["sasl.username"], read_secret(path))


def creates_topics(properties: Mapping[str, str]) -> bool:
    return (_DEFAULTS | dict(properties))["allow.auto.create.topics"].lower() in ("true", "t", "1")


def compresses(properties: Mapping[str, str]) -> bool:
    names = ("compression.type", "compression.codec", "topic.compression.type", "topic.compression.codec")
    return any(properties.get(name, "none") != "none" for name in names)


def id_prefix(properties: Mapping[str, str]) -> str:
    """How the names of the relay's transactional ids and groups begin."""
    return (_DEFAULTS | dict(properties))[ID_PREFIX]


def request_timeout(properties: Mapping[str, str]) -> float:
    """The seconds that Kafka may stay silent."""
    return int((_DEFAULTS | dict(properties))["socket.timeout.ms"]) / 1000


def msk_token(region: str) -> tuple[str, float]:
    from aws_msk_iam_sasl_signer import MSKAuthTokenProvider

    token, expires_ms = MSKAuthTokenProvider.generate_auth_token(region)
    return token, expires_ms / 1000
