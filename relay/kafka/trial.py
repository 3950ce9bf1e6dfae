"""For `relay check`: opens a transaction with no record in it, to see whether the relay could."""

from collections.abc import Mapping, Sequence
from contextlib import closing

from confluent_kafka import KafkaError, KafkaException

from relay.failure import Cause, Failure
from relay.kafka import errors, settings
from relay.kafka.ledger import Marker
from relay.kafka.producer import Throttle
from relay.kafka.transaction import TransactionalProducer

_TIMEOUT = 8
_MARKER_TIMEOUT = 3
_TRIES = 3  # a new cluster makes its topic of offsets during the first, and another check can fence one


def try_transaction(properties: Mapping[str, str], name: str, topics: Sequence[str], brokers: int) -> Failure | None:
    for _ in range(_TRIES):
        failure = _try_once(properties, name, topics, brokers)
        if failure is None or failure.cause is not Cause.no_answer:
            break
    return failure


def _try_once(properties: Mapping[str, str], name: str, topics: Sequence[str], brokers: int) -> Failure | None:
    """It is never committed: it holds only markers, and the broker ends it at its timeout."""
    prefix, topic = settings.id_prefix(properties), None
    try:
        with closing(TransactionalProducer(properties, prefix + name, _TIMEOUT, Throttle())) as producer:
            producer.fence(_TIMEOUT)
            producer.begin()
            for topic in topics:
                producer.send_marker(Marker(prefix + name, [topic], token=0)).result(_MARKER_TIMEOUT)
    except TimeoutError:
        return Failure(Cause.no_answer, "Kafka's group coordinator did not answer")
    except KafkaException as error:
        if topic and error.args[0].code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return errors.forbidden_in_a_transaction(topic)
        has_no_coordinator = topic is None and errors.is_timeout(error)
        failure = errors.refusal(error.args[0], prefix) or (
            errors.too_few_brokers(brokers) if has_no_coordinator else None
        )
        return failure or Failure(Cause.no_answer, f"a transaction cannot be begun: {errors.describe(error)}")
    return None
