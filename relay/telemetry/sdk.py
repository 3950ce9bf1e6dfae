"""Sets up the OpenTelemetry SDK for the daemon from the standard OTEL_ variables."""

import os
import threading
from collections.abc import Callable
from importlib.metadata import entry_points
from typing import Any

from opentelemetry import metrics, trace
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import MetricReader, PeriodicExportingMetricReader
from opentelemetry.sdk.resources import Resource
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

from relay.errors import ConfigError

_FINISH_WITHIN = 1.5


class Sdk:
    def __init__(self, prometheus: bool) -> None:
        named = "OTEL_SERVICE_NAME" in os.environ or "service.name=" in os.environ.get("OTEL_RESOURCE_ATTRIBUTES", "")
        resource = Resource.create({} if named else {"service.name": "outbox-relay"})
        self._shutdowns: list[Callable[[], None]] = []

        readers: list[MetricReader] = [PeriodicExportingMetricReader(exporter) for exporter in _exporters("metrics")]
        if prometheus:
            from opentelemetry.exporter.prometheus import PrometheusMetricReader

            readers.append(PrometheusMetricReader())
        if readers:
            meters = MeterProvider(readers, resource, shutdown_on_exit=False)
            metrics.set_meter_provider(meters)
            self._shutdowns.append(meters.shutdown)

        span_exporters = _exporters("traces")
        self.tracing = bool(span_exporters)
        if self.tracing:
            tracers = TracerProvider(resource=resource, shutdown_on_exit=False)
            for exporter in span_exporters:
                tracers.add_span_processor(BatchSpanProcessor(exporter))
            trace.set_tracer_provider(tracers)
            self._shutdowns.insert(0, tracers.shutdown)

    def shutdown(self) -> None:
        """Flushes, for a bounded time."""
        flushing = threading.Thread(target=lambda: [shutdown() for shutdown in self._shutdowns], daemon=True)
        flushing.start()
        flushing.join(_FINISH_WITHIN)


def _exporters(signal: str) -> list[Any]:
    """Nothing leaves the process unless an endpoint or an exporter is named."""

    def otlp(setting: str) -> str | None:
        return os.getenv(f"OTEL_EXPORTER_OTLP_{signal.upper()}_{setting}") or os.getenv(f"OTEL_EXPORTER_OTLP_{setting}")

    variable = f"OTEL_{signal.upper()}_EXPORTER"
    exporters = []
    for name in (os.getenv(variable) or ("otlp" if otlp("ENDPOINT") else "")).replace(",", " ").split():
        if name in ("none", "prometheus"):  # the http setting is what serves /metrics
            continue
        if name == "otlp":
            name = "otlp_proto_grpc" if otlp("PROTOCOL") == "grpc" else "otlp_proto_http"
        found = entry_points(group=f"opentelemetry_{signal}_exporter", name=name)
        if not found:
            raise ConfigError(f"{variable}: the exporter {name!r} is not installed. For gRPC, install the grpc extra")
        exporters.append(found[name].load()())
    return exporters
