"""What an adapter provides. Adapters store; they don't decide, log or repeat a call.

Each method is one try. The runtime puts a deadline on it by cancelling it, so a cancelled call
must leave no half-used connection behind. An adapter turns its driver's errors into:

- `TransientError`: a link that dropped, a deadlock, a busy database, a read-only reply. The
  runtime repeats the call until its deadline.
- `UnavailableError`: the server can't be reached.
- `ConfigurationError`: a wrong password, database or URL option, or too old a server.
- `BackendError`: any other refusal.

No error may show a password or a job's arguments, in its text or in its causes. An instance
belongs to one event loop, and takes concurrent calls. Each worker has an instance of its own.
"""

import asyncio
from abc import ABC, abstractmethod
from collections.abc import Callable, Mapping, Sequence
from typing import ClassVar, NamedTuple

from msgspec import Struct

from aqueue.model.codec import MAX_PAYLOAD
from aqueue.model.errors import AqueueError, UnsupportedError
from aqueue.model.gates import Revise
from aqueue.model.job import Delivery, Job, Outcome, Status, StoredJob
from aqueue.model.records import Stats
from aqueue.support.urls import Url


class ClaimRequest(Struct):
    #: Take from the first until it has none ready, then from the next.
    queues: Sequence[str]
    limit: int
    lease: float
    token: int
    #: The worker's packed policy, to be saved with each job.
    worker_retry: str
    #: The caller will take "none" for an answer, so wait as long as it takes to be sure.
    certain: bool = False


class Claimed(NamedTuple):
    #: In claim order. A broker may include `abandoned` deliveries.
    deliveries: list[Delivery]
    #: Seconds until a scheduled job is due, if the backend knows of one.
    next_due_in: float | None = None


#: For each pushed job that was not stored, by its id: the id of the job that holds its unique
#: slot, or the error that refused this job alone. Usually empty.
NotStored = dict[str, str | AqueueError]


class Backend(ABC):
    """The operations that every backend has."""

    #: The service's name, for messages.
    title: ClassVar[str]
    #: The URL option `poll_interval` overrides it.
    default_poll_interval: ClassVar[float] = 1.0
    #: The most bytes of arguments that a job may have. Final once `open` has returned.
    max_payload: int = MAX_PAYLOAD
    #: The longest that a job can be held, if there is a limit. Final once `open` has returned.
    longest_attempt: float | None = None
    #: Whether `clear` reaches jobs that are not due yet.
    clears_delayed: ClassVar[bool] = True
    #: Whether workers in other processes depend on `announce_committed` to start promptly.
    announces: ClassVar[bool] = False

    def __init__(self, url: Url, *, create: bool) -> None:
        """Check the URL's options, with no I/O. `create` allows making what doesn't exist."""
        self.url = url
        self.create = create
        self.poll_interval = url.number("poll_interval", self.default_poll_interval)

    @abstractmethod
    async def open(self) -> None:
        """Connect, and check the server and the stored format. Called until it succeeds once.

        After that, every call reconnects by itself as needed.
        """

    @abstractmethod
    async def close(self) -> None:
        """Let go of everything, promptly even if the server is away."""

    @abstractmethod
    async def migrate(self, queues: Sequence[str]) -> list[str]:
        """Create or upgrade what jobs are stored in, and say what was done. Needs no `open`."""

    async def prepare(self, queues: Sequence[str]) -> list[str]:
        """Make sure a worker can serve `queues`; describe server settings that can lose jobs."""
        return []

    @abstractmethod
    async def push(self, jobs: Sequence[Job], *, repeated: bool) -> NotStored:
        """Store the jobs durably, all or none unless this is a broker, and wake their workers.

        `repeated` says that an earlier try may have gone through: where the backend can tell, a
        job whose id it already has is then left as it is and counts as stored.
        """

    async def push_in(self, tx: object, jobs: Sequence[Job]) -> NotStored:
        """Push inside the caller's transaction, and wake nobody."""
        raise UnsupportedError(f"{self.title} can't push inside a transaction; that takes SQL")

    async def announce_committed(self, queues: Mapping[str, str]) -> list[str]:
        """Given queues by job id, return the jobs that no transaction hides, and wake workers."""
        return []

    async def requeue(self, jobs: Sequence[Job]) -> dict[str, str]:
        """Push jobs again under their old, distinct ids, replacing what is stored for those.

        Returns the reason, by job id, for each one that was refused: it is in progress, another
        job holds its unique slot, or the server didn't take it. The rest are durable.
        """
        refused = await self.push(jobs, repeated=False)
        return {job_id: str(error) for job_id, error in refused.items()}

    @abstractmethod
    async def claim(self, request: ClaimRequest) -> Claimed:
        """Lease ready jobs and count an attempt for each, in one atomic step.

        The order is priority (higher first), due time, id. Where the backend can, it passes over
        paused queues and jobs at or past their deadline.
        """

    @abstractmethod
    async def settle(
        self, outcomes: Sequence[Outcome], *, keep_completed: bool, repeated: bool
    ) -> list[Outcome]:
        """Store the outcomes of jobs still in progress under their token; return the others.

        One job may appear twice, under two tokens. With `repeated`, an outcome that an earlier
        try already stored counts as stored, and is not applied twice.
        """

    @abstractmethod
    async def renew(self, deliveries: Sequence[Delivery], lease: float) -> list[Delivery]:
        """Make each lease last at least `lease` from now, and return the ones that are lost.

        A lease that has ended can be renewed until its job is reclaimed.
        """

    async def watch(self, queues: Sequence[str], slots: int, wake: Callable[[], None]) -> None:
        """Call `wake` on connecting, and whenever `queues` may have work, until cancelled.

        Raises when its link is lost, and is then called again. Polling is the safety net.
        """
        await asyncio.Event().wait()

    async def unwatch(self) -> None:  # noqa: B027
        """After `watch` is cancelled: hand back, unspent, what was fetched but never claimed."""

    @abstractmethod
    async def counts(self, queues: Sequence[str], *, only: bool) -> dict[str, Stats]:
        """Figures by queue: for `queues`, and unless `only` for every other that can be found.

        A queue with no jobs may be left out by a backend that knows every figure.
        """

    async def backlog(self, queues: Sequence[str]) -> dict[str, Stats]:
        """`counts` of every queue, where the figures for finished jobs won't be read."""
        return await self.counts(queues, only=False)

    @abstractmethod
    async def clear(self, queue: str, limit: int) -> int:
        """Drop waiting jobs and count them. Called again if it dropped exactly `limit`."""


class Marks(ABC):
    """Small named values that processes agree on, such as the latest tick of each schedule."""

    @abstractmethod
    async def read(self) -> tuple[float, dict[str, bytes]]:
        """The server's clock, and every mark."""

    @abstractmethod
    async def swap(self, name: str, old: bytes | None, new: bytes) -> bool:
        """Set a mark if it still is `old` (None: absent). True if it now is `new`."""


class StatefulBackend(Backend):
    """A backend whose jobs can be looked at and changed where they are. Brokers aren't."""

    marks: Marks

    @abstractmethod
    async def now(self) -> float: ...

    # Recovery

    @abstractmethod
    async def take_abandoned(
        self, limit: int, lease: float, token: int, spare: Sequence[int]
    ) -> list[Delivery]:
        """Lease jobs whose lease ended under `token`, oldest first, counting no attempt.

        Jobs held under one of the `spare` tokens are the caller's own, and are passed over.
        """

    @abstractmethod
    async def take_overdue(self, limit: int, lease: float, token: int) -> list[Delivery]:
        """Lease pending jobs at or past their deadline under `token`, counting no attempt."""

    # History

    @abstractmethod
    async def get(self, ids: Sequence[str]) -> list[StoredJob]: ...

    @abstractmethod
    async def ready(self, queue: str | None, limit: int) -> list[StoredJob]:
        """The jobs that could be claimed now, in claim order."""

    @abstractmethod
    async def history(
        self, status: Status, queue: str | None, name: str | None, limit: int
    ) -> list[StoredJob]:
        """Jobs with any one status. Finished ones come newest first."""

    @abstractmethod
    async def throughput(self, start: float, step: float, steps: int) -> list[dict[Status, int]]:
        """How many of the stored jobs finished in each of `steps` intervals."""

    @abstractmethod
    async def prune(self, before: float, status: Status, limit: int) -> int:
        """Delete up to `limit` jobs that finished with `status` before then, and count them."""

    # Control

    @abstractmethod
    async def cancel(self, job_id: str) -> bool:
        """Cancel a pending job, or mark one in progress. False if it is finished or unknown."""

    @abstractmethod
    async def cancel_requested(self, ids: Sequence[str]) -> list[str]:
        """Those of the jobs that `cancel` has marked."""

    @abstractmethod
    async def save_progress(self, reports: Sequence[tuple[Delivery, bytes]]) -> None:
        """Store each packed report, if its job is still in progress under that token."""

    @abstractmethod
    async def set_paused(self, queue: str, paused: bool) -> None: ...

    @abstractmethod
    async def paused(self) -> list[str]: ...

    # Limits

    @abstractmethod
    async def revise_gates(self, keys: Sequence[str], revise: Revise) -> int:
        """Read the gates and apply the changes that `revise` returns, as one atomic step.

        If `revise` is called again after a conflict, its last answer is the one applied.
        Returns how many jobs were made ready, and wakes their workers.
        """

    @abstractmethod
    async def gates_to_review(self, *, due_only: bool, after: str, limit: int) -> list[str]:
        """The keys past `after`, in order, of all gates or of those whose review is due."""
