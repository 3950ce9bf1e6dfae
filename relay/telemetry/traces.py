"""Spans by OpenTelemetry's messaging conventions. The context travels in each message's `traceparent` header."""

from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, contextmanager, nullcontext

from opentelemetry import trace
from opentelemetry.context import Context
from opentelemetry.trace import Link, Span, SpanKind, StatusCode
from opentelemetry.trace.propagation.tracecontext import TraceContextTextMapPropagator

Headers = Mapping[str, object]

_tracer = trace.get_tracer("relay")
# Not the global propagator: that one would also copy baggage into every stored message.
_propagator = TraceContextTextMapPropagator()
_KINDS = {"create": SpanKind.PRODUCER, "send": SpanKind.CLIENT, "process": SpanKind.CONSUMER}


def is_active() -> bool:
    return trace.get_current_span().get_span_context().is_valid


def start(
    operation: str, system: str, destination: str, message_id: str | None, headers: Headers, *others: Headers
) -> Span:
    """A span under the one that the headers name, or else under the current one. It links to the others' spans."""
    attributes: dict[str, str | int] = {
        "messaging.system": system,
        "messaging.operation.name": operation,
        "messaging.operation.type": operation,
        "messaging.destination.name": destination,
    }
    if others:
        attributes["messaging.batch.message_count"] = 1 + len(others)
    elif message_id:
        attributes["messaging.message.id"] = message_id
    links = [Link(trace.get_current_span(_context(other)).get_span_context()) for other in others]
    return _tracer.start_span(f"{operation} {destination}", _context(headers), _KINDS[operation], attributes, links)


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
    span = start("create", "postgresql", queue, message_id, {})
    headers: dict[str, str] = {}
    _propagator.inject(headers, trace.set_span_in_context(span))
    span.end()
    return headers


def processing(system: str, destination: str, message_id: str | None, headers: Headers) -> AbstractContextManager[None]:
    # Even a span that records nothing costs a tenth of a quick handler.
    if "traceparent" not in headers and isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider):
        return nullcontext()
    return _current(start("process", system, destination, message_id, headers))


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
