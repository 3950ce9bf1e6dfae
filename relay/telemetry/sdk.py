"""Sets up the OpenTelemetry SDK for the daemon from the standard OTEL_ variables."""

import logging
import os
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor
lazy from opentelemetry.exporter.prometheus import PrometheusMetricReader

from relay.telemetry import logs

_FINISH_WITHIN = 1.5
_DISABLED = "OTEL_SDK_DISABLED"


class Sdk:
    """Telemetry never stops delivery: what cannot be set up is left out, with a warning."""

    def __init__(self, prometheus: bool) -> None:
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        self._resource = Resource.get_empty()
        self._shutdowns: list[Callable[[], None]] = []
        self.tracing = False
        with _or_warn("resource"):
            self._resource = Resource.create({} if named else {"service.name": "outbox-relay"})
        with _or_warn("traces"):
            self._set_up_traces()
        with _or_warn("metrics"):
            self._set_up_metrics(prometheus)

    def _set_up_traces(self) -> None:
        if exporters := _exporters("traces"):
            tracers = TracerProvider(resource=self._resource, shutdown_on_exit=False)
            for exporter in exporters:
                tracers.add_span_processor(BatchSpanProcessor(exporter))
            trace.set_tracer_provider(tracers)
            self._shutdowns.append(tracers.shutdown)
            self.tracing = True

    def _set_up_metrics(self, prometheus: bool) -> None:
        readers: list[MetricReader] = []
        with _or_warn("metrics"):
            readers += [PeriodicExportingMetricReader(exporter) for exporter in _exporters("metrics")]
        if prometheus:
            readers.append(PrometheusMetricReader())
        if readers:
            with _enabled():
                meters = MeterProvider(readers, self._resource, shutdown_on_exit=False)
            metrics.set_meter_provider(meters)
            self._shutdowns.append(meters.shutdown)

    def shutdown(self) -> None:
        """Flushes, for a bounded time."""
        flushing = threading.Thread(target=lambda: [shutdown() for shutdown in self._shutdowns], daemon=True)
        flushing.start()
        flushing.join(_FINISH_WITHIN)


def _warn(signal: str, error: str) -> None:
    logs.event("telemetry.unavailable", logging.WARNING, signal=signal, error=error)


@contextmanager
def _or_warn(signal: str) -> Iterator[None]:
    try:
        yield
    except Exception as error:  # its text can quote a variable, and some hold secrets
        _warn(signal, f"an OTEL_ variable has a value that the SDK cannot use ({type(error).__name__})")


@contextmanager
def _enabled() -> Iterator[None]:
    """/metrics is the `http` setting's to turn on and off, but a provider looks at this variable when it is made."""
    value = os.environ.pop(_DISABLED, None)
    try:
        yield
    finally:
        if value is not None:
            os.environ[_DISABLED] = value


def _exporters(signal: str) -> list[Any]:
    """Nothing leaves the process unless an endpoint or an exporter is named."""

    def otlp(setting: str) -> str | None:
        return os.getenv(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}") or os.getenv(f"OTEL_EXPORTER_OTLP_{setting}")

    if os.getenv(_DISABLED, "").strip().lower() == "true":
        return []
    variable = f"OTEL_{signal.upper()}_EXPORTER"
    exporters = []
    for name in (os.getenv(variable) or ("otlp" if otlp("ENDPOINT") else "")).replace(",", " ").split():
        if name in ("none", "prometheus"):  # the http setting is what serves /metrics
            continue
        if name == "otlp":
            name = "otlp_proto_grpc" if otlp("PROTOCOL") == "grpc" else "otlp_proto_http"
        found = entry_points(group=f"opentelemetry_{signal}_exporter", name=name)
        if not found:
            _warn(signal, f"the exporter {name!r} is not installed. For gRPC, install the grpc extra")
            continue
        exporters.append(found[name].load()())
    return exporters
