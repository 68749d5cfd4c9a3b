"""Prometheus metrics of one app and its engine."""

from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, InfoMetricFamily, Metric
from prometheus_client.registry import Collector

if TYPE_CHECKING:
    from onelook.engine.engine import Engine

_BUCKETS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)


class Metrics:
    def __init__(self) -> None:
        self._registry = registry = CollectorRegistry()
        self._requests = Counter("onelook_requests", "Requests finished.", ["route", "status"], registry=registry)
        self._seconds = Histogram(
            "onelook_request_seconds", "Time of successful requests.", ["route"], buckets=_BUCKETS, registry=registry
        )
        self._totals = {
            name: Counter(f"onelook_{name}", text, registry=registry)
            for name, text in [
                ("questions", "Questions answered."),
                ("input_tokens", "Tokens in the whole prompts of the questions answered."),
                ("cached_tokens", "Tokens taken from the cache."),
            ]
        }
        ProcessCollector(registry=registry)

    def watch(self, engine: Engine) -> None:
        self._registry.register(_EngineCollector(engine))

    def observe(self, route: str, status: int, seconds: float, counts: Mapping[str, int]) -> None:
        self._requests.labels(route, status).inc()
        if status == 200:
            self._seconds.labels(route).observe(seconds)
        for name, total in self._totals.items():
            total.inc(counts.get(name, 0))

    def render(self) -> bytes:
        return generate_latest(self._registry)


class _EngineCollector(Collector):
    """The engine's own counts, which the registry asks for at each scrape."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine

    def collect(self) -> Iterator[Metric]:
        info, stats = self._engine.info, self._engine.stats()
        backend = {"model": info.model, "device": info.device, "dtype": info.dtype, "kernels": info.kernels}
        yield InfoMetricFamily("onelook_engine", "What answers, and how.", backend | {"graphs": ",".join(info.graphs)})
        yield GaugeMetricFamily("onelook_fallbacks", "Slower paths in use. /health names them.", len(info.fallbacks))
        yield CounterMetricFamily("onelook_passes", "Passes through the model.", stats.passes)
        yield CounterMetricFamily("onelook_computed_tokens", "Tokens run through the model.", stats.tokens_computed)
        yield CounterMetricFamily("onelook_images_encoded", "Images run through the model.", stats.images_encoded)
        yield GaugeMetricFamily("onelook_waiting_requests", "Requests accepted and not yet answered.", stats.waiting)
        yield GaugeMetricFamily("onelook_waiting_bytes", "Memory that those requests hold.", stats.waiting_bytes)
        yield GaugeMetricFamily("onelook_cache_bytes", "Memory that cached prefixes hold.", stats.cache_bytes)
