"""The two halves of a stored job: a state that scripts change, and an envelope they never open.

An envelope is a version byte, the length of the options in two bytes, the options, the arguments.
"""

import math
from collections.abc import Iterator, Sequence
from typing import Any

import msgspec
from msgspec import Struct

from aqueue.model.errors import UndecodableJobError
from aqueue.model.job import Job, Plan, Status

#: The version of the keys and states, kept in `meta`.
FORMAT = 1

_ENVELOPE_VERSION = b"\x01"
#: How the envelope of a job without options starts.
PLAIN = _ENVELOPE_VERSION + b"\0\0"
#: About what the server spends on a job besides its envelope.
_OVERHEAD = 512


class State(Struct, array_like=True, gc=False):
    """In the order of `pack_state` in `lua/states.lua`, where "" and 0 stand for none."""

    status: Status
    name: str
    queue: str
    priority: int
    due: float
    scheduled_for: float
    #: Infinite for none.
    deadline: float
    created: float
    finished: float
    attempts: int
    token: int
    #: The token of the latest stored outcome, by which a repeat of it is known.
    settled_token: int
    worker_retry: str
    #: The unique slot, for as long as the job holds it.
    slot: str
    slot_until_claim: bool
    #: Where a pending job is held back.
    gate: str
    #: A pending job was set aside, past its deadline.
    overdue: bool
    died: bool
    cancel_requested: bool
    #: Bytes of memory: for the job, and for each value stored beside it.
    size: int
    error: int
    result: int
    progress: int

    @property
    def expires_at(self) -> float | None:
        return None if self.deadline == math.inf else self.deadline

    @property
    def weight(self) -> int:
        return self.size + self.error + self.result + self.progress


#: A job's id and state.
Entry = tuple[str, State]

_unpack_state = msgspec.msgpack.Decoder(State).decode


def read_runs(shown: list[bytes]) -> Iterator[tuple[State, list[str]]]:
    """Undo the scripts' `show`."""
    for position in range(0, len(shown), 2):
        yield _unpack_state(shown[position]), shown[position + 1].decode().split()


def read_entries(shown: list[bytes]) -> list[Entry]:
    return [(job_id, state) for state, ids in read_runs(shown) for job_id in ids]


def pack_jobs(jobs: Sequence[Job]) -> tuple[list[Any], list[bytes]]:
    """The groups and the envelopes that `store` in `lua/push.lua` takes."""
    groups: list[Any] = []
    envelopes = []
    plan, size, head = None, 0, b""
    ids: list[str] = []
    for job in jobs:
        if job.plan is not plan:
            plan, size = job.plan, 0
            head = _ENVELOPE_VERSION + len(plan.options).to_bytes(2) + plan.options
        envelope = head + job.args
        # Rounded, so that jobs of about one size have equal states.
        if (rounded := (len(envelope) + _OVERHEAD) | 127) != size:
            size, ids = rounded, []
            groups.append((_plan_fields(job.plan), size, ids))
        ids.append(job.id)
        envelopes.append(envelope)
    return groups, envelopes


def _plan_fields(plan: Plan) -> tuple[object, ...]:
    return (
        plan.name,
        plan.queue,
        plan.priority,
        plan.run_at,
        plan.delay,
        plan.expires_at,
        plan.expires_in,
        plan.scheduled_for,
        plan.unique_slot,
        plan.unique_waiting,
    )


def open_envelope(envelope: bytes | None) -> tuple[bytes, bytes, Exception | None]:
    """The options, the arguments, and any problem. With one, the arguments are the raw bytes."""
    if envelope is None:
        return b"", b"", UndecodableJobError("the job's arguments are gone from the server")
    end = 3 + int.from_bytes(envelope[1:3])
    if envelope[:1] == _ENVELOPE_VERSION and end <= len(envelope):
        return envelope[3:end], envelope[end:], None
    problem = UndecodableJobError("the job was stored by a newer version of aqueue, or is damaged")
    return b"", envelope, problem
