"""The server's Prometheus metrics."""

from collections.abc import Iterator
from dataclasses import dataclass, fields

from langchain_core.messages import AIMessage
from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, Metric, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from counterlens.apps.server.admission import AdmissionController
from counterlens.graph.context import GraphContext

NAMESPACE = "counterlens"
LATENCY_BUCKETS = (0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120, 300)  # seconds


class ServerMetrics:
    """The metrics of one app, in a `registry` of their own.

    Args:
        admission: Supplies the number of requests and bytes in flight.
        context: Supplies the answering model, whose engine's statistics are exported.
    """

    def __init__(self, admission: AdmissionController, context: GraphContext) -> None:
        self.registry = registry = CollectorRegistry()
        self._responses = Counter(
            f"{NAMESPACE}_requests", "Chat completion requests, by HTTP status.", ["status"], registry=registry
        )
        self._latency = Histogram(
            f"{NAMESPACE}_request_duration_seconds",
            "Time from the arrival of a request to the end of its response.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self._first_token_latency = Histogram(
            f"{NAMESPACE}_time_to_first_token_seconds",
            "Time from the arrival of a streamed request to its first chunk.",
            buckets=LATENCY_BUCKETS,
            registry=registry,
        )
        self._tokens = Counter(f"{NAMESPACE}_tokens", "Tokens of completed requests.", ["type"], registry=registry)
        self._completions = Counter(
            f"{NAMESPACE}_completions", "Completed requests.", ["route", "finish_reason"], registry=registry
        )
        request_gauge = Gauge(f"{NAMESPACE}_requests_in_flight", "Requests running or waiting.", registry=registry)
        request_gauge.set_function(lambda: admission.request_count)
        byte_gauge = Gauge(f"{NAMESPACE}_request_bytes_in_flight", "Bytes of running requests.", registry=registry)
        byte_gauge.set_function(lambda: admission.reserved_bytes)
        registry.register(EngineCollector(context))
        ProcessCollector(registry=registry)

    def record_response(self, status_code: int, duration: float) -> None:
        """Count a response with `status_code` that took `duration` seconds."""
        self._responses.labels(status_code).inc()
        self._latency.observe(duration)

    def record_first_chunk(self, latency: float) -> None:
        """Record that the first chunk of a stream was ready after `latency` seconds."""
        self._first_token_latency.observe(latency)

    def record_completion(self, message: AIMessage) -> None:
        """Count the tokens and the route of `message`, if it is a whole response or the last chunk of one."""
        if message.usage_metadata:
            metadata = message.response_metadata
            self._tokens.labels("prompt").inc(message.usage_metadata["input_tokens"])
            self._tokens.labels("completion").inc(message.usage_metadata["output_tokens"])
            self._completions.labels(metadata["route"], metadata["finish_reason"]).inc()


@dataclass(eq=False)
class EngineCollector(Collector):
    """Exports each field of the engine's statistics: a counter if its name ends in `_total`, and else a gauge."""

    context: GraphContext

    def collect(self) -> Iterator[Metric]:
        get_stats = getattr(self.context.get_model(), "get_stats", None)  # a remote model has none
        if get_stats is None:
            return
        stats = get_stats()
        for field in fields(stats):
            family = CounterMetricFamily if field.name.endswith("_total") else GaugeMetricFamily
            description = field.metadata.get("help", field.name)
            yield family(f"{NAMESPACE}_engine_{field.name}", description, value=getattr(stats, field.name))
