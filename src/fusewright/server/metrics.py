"""What `/metrics` tells Prometheus. No label holds anything that a client wrote."""

import functools

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_SECONDS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 300)


class Metrics:
    def __init__(self) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.in_flight = Gauge("fusewright_requests_in_flight", "Requests that hold a place", registry=registry)
        self.prompt_tokens = Counter("fusewright_prompt_tokens", "Tokens read by finished requests", registry=registry)
        self.completion_tokens = Counter(
            "fusewright_completion_tokens", "Tokens written by finished requests", registry=registry
        )
        self.first_token_seconds = Histogram(
            "fusewright_first_token_seconds", "Time to the first text of a stream", buckets=_SECONDS, registry=registry
        )
        requests = Counter("fusewright_requests", "Requests that ended", ["route", "status"], registry=registry)
        seconds = Histogram(
            "fusewright_request_seconds", "Time to the end of an answer", ["route"], buckets=_SECONDS, registry=registry
        )
        # To find a series takes longer than to add to it.
        self._requests = functools.cache(requests.labels)
        self._seconds = functools.cache(seconds.labels)

    def count_request(self, route: str, status: int, seconds: float) -> None:
        self._requests(route, int(status)).inc()
        self._seconds(route).observe(seconds)
