"""OpenTelemetry spans, by the conventions for messaging systems."""

from collections.abc import AsyncIterator, Iterator, Mapping, Sequence
from contextlib import asynccontextmanager, contextmanager
from traceback import format_exception
from typing import Any

from msgspec.structs import replace
from opentelemetry import context, propagate, trace
from opentelemetry.trace import Link, Span, SpanKind, StatusCode, TracerProvider

from aqueue.backends.base import NotStored
from aqueue.model.errors import JobTimeoutError, Snooze
from aqueue.model.job import Job, Plan
from aqueue.model.options import pack_options, unpack_options
from aqueue.model.sensitive import masked_exception
from aqueue.model.text import describe, storable
from aqueue.runtime.attempt import Attempt, RunningJob
from aqueue.runtime.pushing import Pusher

_MAX_STACK_TRACE = 32 * 1024


class Tracing:
    """Middleware that makes the consumer's span, and the source of pushers that make theirs."""

    def __init__(self, provider: TracerProvider | None) -> None:
        self._tracer = trace.get_tracer("aqueue", tracer_provider=provider)

    def wrap_pusher(self, pusher: Pusher) -> Pusher:
        return _TracedPusher(pusher, self)

    @asynccontextmanager
    async def __call__(self, job: RunningJob) -> AsyncIterator[None]:
        # From an empty context, or a worker started inside a span would adopt every untraced job.
        pushed_in = propagate.extract(job.metadata, context.Context())
        producer = trace.get_current_span(pushed_in).get_span_context()
        attributes = {
            "messaging.message.id": job.id,
            "aqueue.job.name": job.name,
            "aqueue.job.attempt": job.attempt,
        }
        links = [Link(producer)] if producer.is_valid else []
        token = context.attach(pushed_in)
        try:
            with self.span("process", SpanKind.CONSUMER, job.queue, attributes, links) as span:
                try:
                    yield
                except BaseException as error:
                    _note_ending(span, job._attempt, error)
                    raise
                _note_ending(span, job._attempt, None)
        finally:
            context.detach(token)

    @contextmanager
    def span(
        self,
        operation: str,
        kind: SpanKind,
        queue: str | None,
        attributes: Mapping[str, Any],
        links: Sequence[Link] = (),
    ) -> Iterator[Span]:
        with self._tracer.start_as_current_span(
            operation if queue is None else f"{operation} {queue}",
            kind=kind,
            links=links,
            attributes={
                "messaging.system": "aqueue",
                "messaging.operation.name": operation,
                "messaging.operation.type": operation,
                **({} if queue is None else {"messaging.destination.name": queue}),
                **attributes,
            },
            # Left on, these two would copy an exception's text unmasked.
            record_exception=False,
            set_status_on_exception=False,
        ) as span:
            yield span


class _TracedPusher:
    def __init__(self, pusher: Pusher, tracing: Tracing) -> None:
        self._pusher = pusher
        self._tracing = tracing

    async def push(self, job: Job, tx: object) -> str:
        with self._sending([job], {}) as span:
            job_id = await self._pusher.push(job, tx)
            span.set_attribute("messaging.message.id", job_id)
            return job_id

    async def push_chunk(self, jobs: Sequence[Job], tx: object) -> NotStored:
        with self._sending(jobs, {"messaging.batch.message_count": len(jobs)}):
            return await self._pusher.push_chunk(jobs, tx)

    async def close(self) -> None:
        await self._pusher.close()

    @contextmanager
    def _sending(self, jobs: Sequence[Job], attributes: dict[str, Any]) -> Iterator[Span]:
        """Start the producer's span, and put its context into the jobs."""
        plans = {id(job.plan): job.plan for job in jobs}
        if (name := _only({plan.name for plan in plans.values()})) is not None:
            attributes["aqueue.job.name"] = name
        queue = _only({plan.queue for plan in plans.values()})
        with self._tracing.span("send", SpanKind.PRODUCER, queue, attributes) as span:
            carrier: dict[str, str] = {}
            propagate.inject(carrier)
            if carrier:
                traced = {key: _carrying(plan, carrier) for key, plan in plans.items()}
                for job in jobs:
                    job.plan = traced[id(job.plan)]
            try:
                yield span
            except Exception as error:
                # Not its text: with inline:// this is the handler's own exception.
                _set_error(span, type(error).__name__)
                raise


def _only(values: set[str]) -> str | None:
    return values.pop() if len(values) == 1 else None


def _carrying(plan: Plan, carrier: dict[str, str]) -> Plan:
    saved = unpack_options(plan.options)
    try:
        options = pack_options(replace(saved, metadata=carrier | saved.metadata))
    except ValueError:  # The metadata has no room left, and the job matters more than its trace.
        return plan
    return replace(plan, options=options)


def _note_ending(span: Span, attempt: Attempt, error: BaseException | None) -> None:
    if attempt.interruption == "timeout":
        _set_error(span, JobTimeoutError.__name__)
    elif attempt.interruption is not None:
        span.set_attribute("aqueue.job.interrupted", attempt.interruption)
    elif error is not None and not isinstance(error, Snooze) and span.is_recording():
        secrets = attempt.secrets
        exception, message = describe(error, secrets)
        stack = "".join(format_exception(masked_exception(error, secrets)))
        span.add_event(
            "exception",
            {
                "exception.type": exception,
                "exception.message": message,
                "exception.stacktrace": storable(stack, _MAX_STACK_TRACE),
            },
        )
        _set_error(span, exception, message)


def _set_error(span: Span, exception: str, message: str | None = None) -> None:
    span.set_attribute("error.type", exception)
    span.set_status(StatusCode.ERROR, message)
