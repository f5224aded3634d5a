"""Limits across all workers, and the one function that decides who passes a gate."""

import hashlib
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass
from functools import lru_cache
from typing import Any, NamedTuple

import msgspec

from aqueue.model.durations import Duration, to_seconds
from aqueue.model.gates import FREE_AT_ONCE, Gate, GateChange
from aqueue.model.job import Delivery
from aqueue.model.names import check_count, check_name

#: A gate is looked at this often anyway, in case its holder's worker died or its limit changed.
REVIEW_SECONDS = 10.0
# Freed jobs come back to the gate, which then frees more. This covers those that never do.
_FOLLOW_UP_SECONDS = 1.0


@dataclass(frozen=True, kw_only=True)
class Limit:
    """At most `concurrent` running at once, or `rate` starts in any `per` seconds.

    `key` names a parameter: each of its values gets a budget of its own. Jobs whose limits have
    the same `name` share a budget.
    """

    concurrent: int | None = None
    rate: int | None = None
    per: Duration | None = None
    key: str | None = None
    name: str | None = None

    def __post_init__(self) -> None:
        if self.concurrent is None and self.rate is None:
            raise ValueError("a Limit needs concurrent=, or rate= and per=")
        if (self.rate is None) != (self.per is None):
            raise ValueError("rate= and per= go together, as in Limit(rate=100, per=60)")
        if self.name is not None:
            check_name(self.name, "limit")
        self.rules("")

    def rules(self, job_name: str) -> list["Rule"]:
        # The size is no part of the identity, so a limit that is raised keeps its gates.
        budget = (self.name, self.key is not None) if self.name else (job_name, self.key, "job")
        rules = []
        if self.concurrent is not None:
            size = check_count(self.concurrent, "concurrent")
            rules.append(Rule(_digest(repr(budget).encode()), size, None, self.key))
        if self.rate is not None and self.per is not None:
            size, per = check_count(self.rate, "rate"), to_seconds(self.per, "per", positive=True)
            rules.append(Rule(_digest(repr((budget, per)).encode()), size, per, self.key))
        return rules


class Rule(NamedTuple):
    identity: str
    size: int
    #: None for a limit on concurrency.
    per: float | None
    parameter: str | None

    def gate_key(self, arguments: Mapping[str, Any]) -> str:
        if self.parameter is None:
            return f"{self.identity}:"
        value = msgspec.json.encode(arguments.get(self.parameter), order="sorted")
        return f"{self.identity}:{_digest(value) if len(value) > 100 else _short_digest(value)}"


def _digest(data: bytes) -> str:
    return hashlib.blake2b(data, digest_size=12).hexdigest()


_short_digest = lru_cache(maxsize=4096)(_digest)


class _State(msgspec.Struct, array_like=True):
    #: Where its held jobs came from. Only a worker of those queues can say a limit is gone.
    queues: set[str] = set()
    #: For a rate: (moment, how many jobs started by then), oldest first.
    starts: list[tuple[float, int]] = []


_states = msgspec.json.Decoder(_State)


class _Budget:
    """One gate while it is revised."""

    __slots__ = ("admitted", "gate", "held", "room", "rule", "state")

    def __init__(self, gate: Gate, rule: Rule, now: float) -> None:
        self.gate, self.rule = gate, rule
        self.state = _states.decode(gate.state) if gate.state else _State()
        self.admitted: dict[str, int] = {}
        self.held: list[Delivery] = []
        if rule.per is None:
            self.room = rule.size - len(gate.holders)
        else:
            self.state.starts = [start for start in self.state.starts if start[0] + rule.per > now]
            self.room = rule.size - sum(count for _, count in self.state.starts)

    def change(self, now: float, sweeping: bool) -> GateChange:
        gate, per, starts = self.gate, self.rule.per, self.state.starts
        holders = gate.holders | self.admitted if per is None else {}
        if per is not None and self.admitted:
            count = len(self.admitted)
            # About a hundred entries a window. Merging moves starts later, which is safe.
            if starts and starts[-1][0] // (per / 100) == now // (per / 100):
                count += starts.pop()[1]
            starts.append((now, count))
        free = min(max(self.room, 0), FREE_AT_ONCE) if gate.holding else 0
        holding = gate.holding or bool(self.held)
        review_at: float | None = now + REVIEW_SECONDS
        if holding:
            waits = [REVIEW_SECONDS]
            if free:
                waits.append(_FOLLOW_UP_SECONDS)
            if per is not None and starts:
                waits.append(starts[0][0] + per - now)
            review_at = now + min(waits)
        elif per is not None and starts:
            review_at = starts[-1][0] + per
        elif sweeping and not holders:
            review_at = None
        state = msgspec.json.encode(self.state)
        return GateChange(gate.key, holders, state, review_at, self.held, free)


def revise(
    now: float,
    gates: Mapping[str, Gate],
    rules: Mapping[str, Rule],
    applicants: Sequence[tuple[Delivery, Sequence[str]]] = (),
    sweeper_queues: Collection[str] | None = None,
) -> list[GateChange]:
    """Give each applicant a place at all of its gates or at none, and free held jobs into the rest.

    A worker's sweep gives `sweeper_queues`. It also deletes unused gates, and opens the ones
    whose limit is no longer among `rules`.
    """
    budgets: dict[str, _Budget] = {}
    changes = []
    for key, gate in gates.items():
        if (rule := rules.get(key.partition(":")[0])) is not None:
            budgets[key] = _Budget(gate, rule, now)
        elif sweeper_queues is not None:
            changes += _without_rule(gate, now, sweeper_queues)
    for delivery, keys in applicants:
        for key in keys:
            if (budget := budgets[key]).room <= 0:
                budget.held.append(delivery)
                budget.state.queues.add(delivery.queue)
                break
        else:
            for key in keys:
                budget = budgets[key]
                budget.room -= 1
                budget.admitted[delivery.id] = delivery.token
    sweeping = sweeper_queues is not None
    # Past holders can stay on a gate that nobody waits at: every reading leaves them out.
    return changes + [
        budget.change(now, sweeping)
        for budget in budgets.values()
        if sweeping or budget.admitted or budget.held or budget.gate.holding
    ]


def _without_rule(gate: Gate, now: float, queues: Collection[str]) -> list[GateChange]:
    if gate.holding:
        if _states.decode(gate.state).queues.isdisjoint(queues):
            return []  # Another application's.
        return [GateChange(gate.key, gate.holders, gate.state, now, free=FREE_AT_ONCE)]
    if gate.holders or gate.review_at > now:
        return []
    return [GateChange(gate.key, {}, b"", None)]
