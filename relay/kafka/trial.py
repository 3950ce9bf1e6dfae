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


def try_transaction(properties: Mapping[str, str], name: str, topics: Sequence[str], brokers: int) -> Failure | None:
    """It is never committed: it holds only markers, and the broker ends it at its timeout."""
    prefix, topic = settings.id_prefix(properties), topics[0]
    try:
        with closing(TransactionalProducer(properties, prefix + name, _TIMEOUT, Throttle())) as producer:
            producer.fence(_TIMEOUT)
            producer.begin()
            for topic in topics:
                producer.send_marker(Marker(prefix + name, topic, token=0)).result(_TIMEOUT)
    except (KafkaException, TimeoutError) as error:
        cause = error.args[0] if error.args else None
        if isinstance(cause, KafkaError) and cause.code() == KafkaError.TOPIC_AUTHORIZATION_FAILED:
            return errors.forbidden_in_a_transaction(topic)
        failure = errors.refusal(cause, prefix) or errors.too_few_brokers(brokers)
        return failure or Failure(
            Cause.no_answer, f"a transaction cannot be begun: {errors.describe(error) or 'no answer'}"
        )
    return None
