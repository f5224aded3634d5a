import asyncio

import pytest
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import SimpleSpanProcessor
from opentelemetry.sdk.trace.export.in_memory_span_exporter import InMemorySpanExporter
from opentelemetry.trace import SpanKind, StatusCode

from aqueue import JobQueue, Sensitive, Snooze, current_job
from aqueue.model.options import MAX_OPTIONS
from aqueue.telemetry import enable_tracing
from tests.harness import ONCE, at_once, drain

on_sqlite = pytest.mark.backends("sqlite")

SECRET = "hunter2-open-sesame"


class Traces:
    def __init__(self, app):
        self._exporter, provider = InMemorySpanExporter(), TracerProvider(shutdown_on_exit=False)
        provider.add_span_processor(SimpleSpanProcessor(self._exporter))
        enable_tracing(app, provider)
        enable_tracing(app, provider)  # Twice must not double the spans.
        self.span = provider.get_tracer("test").start_as_current_span

    def of(self, kind):
        return [span for span in self._exporter.get_finished_spans() if span.kind is kind]

    def dump(self):
        return "".join(span.to_json() for span in self._exporter.get_finished_spans())


@pytest.fixture
def traces(app):
    return Traces(app)


async def test_a_job_joins_the_trace_of_the_request_that_pushed_it(app, traces):
    seen = []

    @app.job(queue="mail")
    def send():
        with traces.span("smtp"):
            seen.append(current_job().metadata["tenant"])

    with traces.span("request") as request:
        ref = await send.using(metadata={"tenant": "acme"}).push()
    with traces.span("start-up"):
        await drain(app)

    (producer,), (consumer,) = traces.of(SpanKind.PRODUCER), traces.of(SpanKind.CONSUMER)
    (inner,) = (span for span in traces.of(SpanKind.INTERNAL) if span.name == "smtp")
    for child, parent in ((producer, request), (consumer, producer), (inner, consumer)):
        assert child.parent.span_id == parent.context.span_id
        assert child.context.trace_id == request.context.trace_id
    assert consumer.links[0].context.span_id == producer.context.span_id
    for span, operation in ((producer, "send"), (consumer, "process")):
        assert span.name == f"{operation} mail"
        assert dict(span.attributes).items() >= {
            ("messaging.system", "aqueue"),
            ("messaging.operation.type", operation),
            ("messaging.destination.name", "mail"),
            ("messaging.message.id", ref.id),
            ("aqueue.job.name", "send"),
        }
    assert seen == ["acme"]


@on_sqlite
async def test_every_way_to_push_carries_its_own_trace(app, traces):
    @app.job
    async def noop():
        pass

    ways = {
        "push": noop.push,
        "by name": lambda: app.push("noop"),
        "many": lambda: app.push_many([noop.prepare()]),
        "sync": lambda: asyncio.to_thread(noop.push_sync),
    }

    async def request(way):
        with traces.span(way) as span:
            refs = await ways[way]()
        return (refs[0] if way == "many" else refs).id, span.context.trace_id

    pushed = dict(await asyncio.gather(*map(request, ways)))
    await drain(app)
    ran = traces.of(SpanKind.CONSUMER)
    assert {
        span.attributes["messaging.message.id"]: span.context.trace_id for span in ran
    } == pushed
    counts = [
        span.attributes.get("messaging.batch.message_count")
        for span in traces.of(SpanKind.PRODUCER)
    ]
    assert (len(counts), counts.count(1)) == (4, 1)


@on_sqlite
async def test_an_untraced_job_starts_a_trace_of_its_own(app, make_app, traces):
    app.job(lambda: None, name="noop")
    await make_app().push("noop")
    await app.push("noop", metadata={"traceparent": "nonsense"})
    await app.push("noop", metadata={"full": "x" * (MAX_OPTIONS - 30)})
    with traces.span("start-up"):
        await drain(app)
    assert [span.parent for span in traces.of(SpanKind.CONSUMER)] == [None] * 3


@on_sqlite
async def test_each_failed_attempt_is_an_error_with_its_secrets_masked(app, traces):
    @app.job(retry=at_once(2))
    async def log_in(token: Sensitive[str]):
        try:
            raise KeyError(token)
        except KeyError as error:
            raise ValueError(f"bad token {token}") from error

    await log_in.push(SECRET)
    await drain(app)
    spans = traces.of(SpanKind.CONSUMER)
    assert [span.attributes["aqueue.job.attempt"] for span in spans] == [1, 2]
    for span in spans:
        assert span.status.description == "bad token [redacted]"
        assert span.attributes["error.type"] == "ValueError"
        assert "in log_in" in span.events[0].attributes["exception.stacktrace"]
    assert SECRET not in traces.dump()


async def test_an_inline_failure_leaks_through_neither_span():
    app = JobQueue("inline://")
    traces = Traces(app)

    @app.job
    async def log_in(token: Sensitive[str]):
        raise ValueError(token)

    with pytest.raises(ValueError, match=SECRET):
        await log_in.push(SECRET)
    assert traces.of(SpanKind.PRODUCER)[0].status.status_code is StatusCode.ERROR
    assert SECRET not in traces.dump()


@on_sqlite
async def test_a_timeout_is_an_error_and_a_snooze_is_not(app, traces):
    @app.job(timeout=0.05, retry=ONCE)
    async def hangs():
        await asyncio.Event().wait()

    @app.job
    async def snoozes():
        raise Snooze(600)

    await app.push_many([hangs.prepare(), snoozes.prepare()])
    await drain(app)
    errors = {
        span.attributes["aqueue.job.name"]: span.attributes.get("error.type")
        for span in traces.of(SpanKind.CONSUMER)
    }
    assert errors == {"hangs": "JobTimeoutError", "snoozes": None}
