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
    KafkaError._MSG_TIMED_OUT: Cause.no_answer,
}
# A record gets one of these when its transaction has failed for a reason that lies elsewhere.
_OF_THE_TRANSACTION = {
    KafkaError._PURGE_QUEUE,
    KafkaError._PURGE_INFLIGHT,
    KafkaError._STATE,
    KafkaError._FATAL,
    KafkaError._FENCED,
    KafkaError.PRODUCER_FENCED,
    KafkaError.INVALID_PRODUCER_EPOCH,
    KafkaError.INVALID_PRODUCER_ID_MAPPING,
    KafkaError.INVALID_TXN_STATE,
    KafkaError.CONCURRENT_TRANSACTIONS,
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED,
}
_FENCED = {KafkaError._FENCED, KafkaError.PRODUCER_FENCED, KafkaError.INVALID_PRODUCER_EPOCH}
_REPLICAS_BY_DEFAULT = 3  # of Kafka's transaction log
_REFUSALS = {
    KafkaError.TRANSACTIONAL_ID_AUTHORIZATION_FAILED: "its user needs Write on transactional ids that start with {}",
    KafkaError.GROUP_AUTHORIZATION_FAILED: "its user needs Read on groups that start with {}",
    KafkaError.CLUSTER_AUTHORIZATION_FAILED: "its user needs IdempotentWrite on the cluster",
    KafkaError.INVALID_TRANSACTION_TIMEOUT: "the broker's transaction.max.timeout.ms is too low",
    KafkaError._UNSUPPORTED_FEATURE: "the broker does not have them",
    KafkaError.UNSUPPORTED_VERSION: "the broker does not have them",
    KafkaError.UNSUPPORTED_FOR_MESSAGE_FORMAT: "the broker does not have them",
}


def produce_failure(error: KafkaError, topic: str) -> Failure:
    return _failure(_CAUSES.get(error.code(), Cause.partition_error), error, topic)


def lookup_failure(error: KafkaError, topic: str) -> Failure:
    if error.code() == KafkaError.UNKNOWN_TOPIC_OR_PART:
        return _failure(Cause.missing_topic, error, topic)
    return _failure(_CAUSES.get(error.code(), Cause.topic_error), error, topic)


def is_of_the_transaction(error: KafkaError) -> bool:
    return error.code() in _OF_THE_TRANSACTION


def is_timeout(error: Exception) -> bool:
    return isinstance(error.args[0], KafkaError) and error.args[0].retriable()


def is_fenced(error: KafkaError) -> bool:
    return error.code() in _FENCED


def refusal(error: object, id_prefix: str) -> Failure | None:
    """If the error says that the relay may not, or cannot, use transactions at all."""
    if not isinstance(error, KafkaError) or error.code() not in _REFUSALS:
        return None
    return no_transactions(f"{_REFUSALS[error.code()].format(id_prefix)} ({error.name()})")


def too_few_brokers(brokers: int) -> Failure | None:
    """The likely cause, when a small cluster never names a coordinator."""
    if brokers >= _REPLICAS_BY_DEFAULT:
        return None
    return no_transactions(
        f"Kafka names no coordinator. A cluster of {brokers} needs transaction.state.log.replication.factor, "
        f"transaction.state.log.min.isr and offsets.topic.replication.factor set to at most {brokers}"
    )


def forbidden_in_a_transaction(topic: str) -> Failure:
    return Failure(
        Cause.forbidden, f"topic {topic}: exactly-once needs Write and Read on it (TOPIC_AUTHORIZATION_FAILED)"
    )


def no_transactions(why: str) -> Failure:
    return Failure(Cause.no_transactions, f"exactly-once needs Kafka transactions, which the relay cannot use: {why}")


def describe(error: BaseException) -> str:
    is_from_kafka = isinstance(error, KafkaException) and isinstance(error.args[0], KafkaError)
    return str(error.args[0].str() if is_from_kafka else error)


def _failure(cause: Cause, error: KafkaError, topic: str) -> Failure:
    said = error.str().replace("\0", "")
    if cause is Cause.missing_topic:
        return Failure(cause, f"topic {topic} does not exist ({error.name()}: {said})")
    return Failure(cause, f"topic {topic}: {said} ({error.name()})")
