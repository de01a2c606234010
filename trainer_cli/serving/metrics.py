"""The server's Prometheus metrics. No label contains request data."""

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector

_DURATION_BUCKETS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120)
_BATCH_SIZE_BUCKETS = tuple(2**exponent for exponent in range(11))


class ServerMetrics:
    """The metrics that all routes share. A domain registers additional metrics with `registry`."""

    def __init__(self) -> None:
        registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self.registry = registry
        self.requests = Counter("trainer_requests", "Finished requests.", ["route", "status"], registry=registry)
        self.request_duration = Histogram(
            "trainer_request_duration_seconds",
            "The time from a request's headers to the end of its response.",
            ["route"],
            buckets=_DURATION_BUCKETS,
            registry=registry,
        )
        self.requests_in_flight = Gauge(
            "trainer_requests_in_flight", "POST requests that are queued or running.", registry=registry
        )
        self.batch_size = Histogram(
            "trainer_batch_size",
            "The rows in each batch, or the sequences in each decode step.",
            buckets=_BATCH_SIZE_BUCKETS,
            registry=registry,
        )
        self.input_warnings = Counter(
            "trainer_input_warnings",
            "Messages about inputs, such as unknown categories. They are not logged, since they quote values.",
            registry=registry,
        )
