"""Spans by OpenTelemetry's messaging conventions. The context travels in each message's `traceparent` header."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import NamedTuple

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

Headers = Mapping[str, object]

_tracer = trace.get_tracer("relay")
# Not the global propagator: that one would also copy baggage into every stored message.
_propagator = TraceContextTextMapPropagator()
_KINDS = {"create": SpanKind.PRODUCER, "send": SpanKind.CLIENT, "process": SpanKind.CONSUMER}


class Traced(NamedTuple):
    id: str | None
    headers: Headers
    is_tombstone: bool = False


def is_active() -> bool:
    return trace.get_current_span().get_span_context().is_valid


def start(
    operation: str, system: str, destination: str, messages: Sequence[Traced], consumer_group: str | None = None
) -> Span:
    """A span under the one that the first message names, or else under the current one. It links to each one's."""
    attributes: dict[str, str | int | bool] = {
        "messaging.system": system,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
    }
    first, *others = messages
    if others:
        attributes["messaging.batch.message_count"] = len(messages)
    elif first.id:
        attributes["messaging.message.id"] = first.id
    if first.is_tombstone and system == "kafka" and not others:
        attributes["messaging.kafka.message.tombstone"] = True
    if consumer_group is not None:
        attributes["messaging.consumer.group.name"] = consumer_group
    contexts = [_context(message.headers) for message in messages]
    links = [Link(trace.get_current_span(context).get_span_context()) for context in contexts if context]
    return _tracer.start_span(f"{operation} {destination}", contexts[0], _KINDS[operation], attributes, links)


def _context(headers: Headers) -> Context | None:
    if "traceparent" not in headers:
        return None
    return _propagator.extract({name: str(headers[name]) for name in _propagator.fields if name in headers})


def end(span: Span, error_type: str | None = None) -> None:
    """Only an error's type is recorded: its text may quote a payload."""
    if error_type:
        span.set_attribute("error.type", error_type)
        span.set_status(StatusCode.ERROR)
    span.end()


def creation_headers(queue: str, message_id: str | None) -> dict[str, str]:
    """Records that a message was created, and returns the headers that carry the trace on."""
    span = start("create", "postgresql", queue, [Traced(message_id, {})])
    headers: dict[str, str] = {}
    _propagator.inject(headers, trace.set_span_in_context(span))
    span.end()
    return headers


def processing(
    system: str, destination: str, message: Traced, consumer_group: str | None
) -> AbstractContextManager[None]:
    # Even a span that records nothing costs a tenth of a quick handler.
    if "traceparent" not in message.headers and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return nullcontext()
    return _current(start("process", system, destination, [message], consumer_group))


@contextmanager
def _current(span: Span) -> Iterator[None]:
    error_type = None
    try:
        with trace.use_span(span, record_exception=False, set_status_on_exception=False):
            yield
    except Exception as error:
        error_type = type(error).__qualname__
        raise
    finally:
        end(span, error_type)
