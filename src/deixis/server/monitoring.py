"""Prometheus metrics. Each application has its own registry."""

import time

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from starlette.types import ASGIApp, Message, Receive, Scope, Send

from deixis.server.access import LABEL_STUDIO_PREFIX, get_route

# Other paths share one label, or clients could add series without end.
_ROUTES = (
    "/v1/detect",
    "/v1/ground",
    "/v1/refer",
    "/v1/ask",
    "/v1/preview",
    "/health",
    f"{LABEL_STUDIO_PREFIX}/predict",
)
_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 25, 60, 120)


class Metrics:
    def __init__(self) -> None:
        registry = self.registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.requests = Counter(
            "deixis_requests", "Requests answered.", ["route", "status"], registry=registry
        )
        self.seconds = Histogram(
            "deixis_request_seconds",
            "From a request's headers to its reply.",
            ["route"],
            buckets=_SECONDS,
            registry=registry,
        )
        self.batches = Histogram(
            "deixis_batch_size", "Requests run together.", buckets=(1, 2, 4, 8), registry=registry
        )
        self.waiting = Gauge("deixis_waiting", "Requests in the queue.", registry=registry)


class MetricsMiddleware:
    def __init__(self, app: ASGIApp, metrics: Metrics) -> None:
        self.app, self.metrics = app, metrics

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] != "http":
            return await self.app(scope, receive, send)
        route = get_route(scope) if get_route(scope) in _ROUTES else "other"
        start = time.perf_counter()

        async def send_counted(message: Message) -> None:
            if message["type"] == "http.response.start":
                self.metrics.requests.labels(route, message["status"]).inc()
                self.metrics.seconds.labels(route).observe(time.perf_counter() - start)
            await send(message)

        await self.app(scope, receive, send_counted)
