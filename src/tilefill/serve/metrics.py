"""What `/metrics` reports, in Prometheus's format."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Histogram, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily, Metric
from prometheus_client.registry import Collector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from tilefill.model.results import Stats
from tilefill.serve.scheduler import Scheduler

_COUNTS = {
    "prompt_tokens": "Tokens in the prompts of finished answers",
    "cached_tokens": "Those of them that came from the prefix cache",
    "output_tokens": "Tokens in finished answers",
    "rows": "Rows that they took",
}
_WAITS = (0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics(Collector):
    def __init__(self, scheduler: Scheduler, pages: int) -> None:
        self._scheduler, self._pages = scheduler, pages
        self.registry = registry = CollectorRegistry()
        registry.register(self)
        ProcessCollector(registry=registry)
        self._responses = Counter("tilefill_responses", "HTTP responses", ["status"], registry=registry)
        self._counts = {name: Counter(f"tilefill_{name}", text, registry=registry) for name, text in _COUNTS.items()}
        self._ttft = Histogram("tilefill_first_token_seconds", "Waiting included", buckets=_WAITS, registry=registry)

    def collect(self) -> Iterator[Metric]:
        scheduler = self._scheduler
        yield CounterMetricFamily("tilefill_passes", "Passes, each shared by the running requests", scheduler.passes)
        yield GaugeMetricFamily("tilefill_requests_running", "Requests that share passes", len(scheduler.running))
        yield GaugeMetricFamily("tilefill_requests_queued", "Requests that wait", len(scheduler.waiting))
        yield GaugeMetricFamily("tilefill_kv_pages_used", "KV pages that only requests hold", scheduler.request_pages)
        yield GaugeMetricFamily("tilefill_kv_pages_cached", "KV pages in the prefix cache", scheduler.cached_pages)
        yield GaugeMetricFamily("tilefill_kv_pages_limit", "KV pages in all", self._pages)

    def record(self, stats: Stats) -> None:
        self._ttft.observe(stats.ttft_s)
        for name, counter in self._counts.items():
            counter.inc(getattr(stats, name))

    def counting(self, app: ASGIApp) -> ASGIApp:
        async def counted(scope: Scope, receive: Receive, send: Send) -> None:
            async def noting(message: Message) -> None:
                if message["type"] == "http.response.start":
                    self._responses.labels(message["status"]).inc()
                await send(message)

            await app(scope, receive, noting)

        return counted
