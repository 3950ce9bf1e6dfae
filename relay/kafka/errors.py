"""Says what an error from Kafka means for a publish."""

from confluent_kafka import KafkaError, KafkaException

from relay.failure import Cause, Failure

_CAUSES = {
    KafkaError.MSG_SIZE_TOO_LARGE: Cause.rejected,
    KafkaError.RECORD_LIST_TOO_LARGE: Cause.rejected,
    KafkaError.INVALID_RECORD: Cause.rejected,
    KafkaError.INVALID_MSG: Cause.rejected,
    KafkaError._INVALID_DIFFERENT_RECORD: Cause.rejected,
    KafkaError.TOPIC_AUTHORIZATION_FAILED: Cause.forbidden,
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: Cause.forbidden,
    KafkaError.TOPIC_EXCEPTION: Cause.topic_error,
    KafkaError.INVALID_TIMESTAMP: Cause.topic_error,
    KafkaError.UNSUPPORTED_COMPRESSION_TYPE: Cause.topic_error,
    KafkaError._UNKNOWN_TOPIC: Cause.missing_topic,
}


def produce_failure(error: KafkaError, topic: str) -> Failure:
    return _failure(_CAUSES.get(error.code(), Cause.partition_error), error, topic)


def lookup_failure(error: KafkaError, topic: str) -> Failure:
    if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
        return _failure(Cause.missing_topic, error, topic)
    return _failure(_CAUSES.get(error.code(), Cause.topic_error), error, topic)


def describe(error: Exception) -> str:
    is_from_kafka = isinstance(error, KafkaException) and isinstance(error.args[0], KafkaError)
    return str(error.args[0].str() if is_from_kafka else error)


def _failure(cause: Cause, error: KafkaError, topic: str) -> Failure:
    said = error.str().replace("\0", "")
    if cause is Cause.missing_topic:
        return Failure(cause, f"topic {topic} does not exist ({error.name()}: {said})")
    return Failure(cause, f"topic {topic}: {said} ({error.name()})")
