"""Prometheus metrics and OpenTelemetry traces. Each is off until it is enabled."""

from typing import TYPE_CHECKING, Any

from aqueue.app.queue import JobQueue
from aqueue.support.drivers import needing_extra

if TYPE_CHECKING:
    from opentelemetry.trace import TracerProvider
    from prometheus_client import CollectorRegistry

    from aqueue.telemetry.metrics import Metrics

__all__ = ["enable_metrics", "enable_tracing"]


def enable_metrics(app: JobQueue[Any], registry: "CollectorRegistry | None" = None) -> "Metrics":
    """Count and time the app's jobs, in `registry` or the default one.

    Calling it again returns the same `Metrics`.
    """
    with needing_extra("prometheus", "enable_metrics"):
        from aqueue.telemetry.metrics import Metrics

    metrics = app._setup.meter
    if not isinstance(metrics, Metrics):
        metrics = app._setup.meter = Metrics(app, registry)
    elif registry not in (None, metrics.registry):
        raise ValueError("this app's metrics are already enabled, in another registry")
    return metrics


def enable_tracing(app: JobQueue[Any], tracer_provider: "TracerProvider | None" = None) -> None:
    """Make a span for each push and each attempt, with `tracer_provider` or the global one.

    Calling it again replaces the provider.
    """
    with needing_extra("otel", "enable_tracing"):
        from aqueue.telemetry.tracing import Tracing

    setup, tracing = app._setup, Tracing(tracer_provider)
    setup.wrap_pusher = tracing.wrap_pusher
    # Outermost, so that what other middleware does falls inside the job's span.
    others = [each for each in setup.middleware if not isinstance(each, Tracing)]
    setup.middleware[:] = [tracing, *others]
