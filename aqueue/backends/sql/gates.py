"""Limits in a table: a gate's row is locked while it is revised."""

from collections.abc import Sequence

import msgspec

from aqueue.backends.sql.leases import SqlLeases
from aqueue.backends.sql.statements import LEASED, Change
from aqueue.db.link import Row, Session, clock
from aqueue.model.gates import FREE_AT_ONCE, Gate, GateChange, Revise

_LOCK = """
    SELECT gate, holders, state, holding, review_at FROM aqueue_gates
    WHERE gate IN :keys ORDER BY gate FOR UPDATE
"""
_CREATE = """
    INSERT INTO aqueue_gates (gate, holders, state, holding, review_at)
    VALUES (:gate, :holders, :state, :holding, :review_at) ON CONFLICT DO NOTHING
"""
_SAVE = """
    UPDATE aqueue_gates
    SET holders = :holders, state = :state, holding = :holding, review_at = :review_at
    WHERE gate = :gate
"""
_EMPTY = {"holders": b"{}", "state": b"", "holding": False, "review_at": 0.0}
_holders = msgspec.json.Decoder(dict[str, int])


class SqlGates(SqlLeases):
    async def revise_gates(self, keys: Sequence[str], revise: Revise) -> int:
        async def apply(session: Session) -> int:
            gates = await self._lock(session, keys)
            await self._drop_past_holders(session, gates)
            changes = revise(await clock(session), gates)
            freed = await self._free(session, gates, changes)
            await self._save(session, gates, changes)
            return freed

        freed = await self.link.transact(apply)
        if freed:
            self.announce(None)
        return freed

    async def gates_to_review(self, *, due_only: bool, after: str, limit: int) -> list[str]:
        due = " AND review_at <= :now" if due_only else ""
        rows = await self.link.fetch(
            f"SELECT gate FROM aqueue_gates WHERE gate > :after{due} ORDER BY gate LIMIT :limit",
            after=after,
            limit=limit,
        )
        return [row[0] for row in rows]

    async def _lock(self, session: Session, keys: Sequence[str]) -> dict[str, Gate]:
        gates: dict[str, Gate] = {}
        missing = sorted(keys)
        while True:
            for key, holders, *rest in await session.fetch(_LOCK, keys=missing):
                gates[key] = Gate(key, _holders.decode(holders), *rest)
            if not (missing := [key for key in missing if key not in gates]):
                return gates
            await session.execute_many(_CREATE, [{"gate": key, **_EMPTY} for key in missing])

    async def _drop_past_holders(self, session: Session, gates: dict[str, Gate]) -> None:
        if not (ids := [job_id for gate in gates.values() for job_id in gate.holders]):
            return
        rows = await session.fetch(
            f"SELECT id, token FROM aqueue_jobs WHERE id IN :ids AND {LEASED}", ids=ids
        )
        tokens = {row[0]: row[1] for row in rows}
        for gate in gates.values():
            gate.holders = {
                job_id: token
                for job_id, token in gate.holders.items()
                if tokens.get(job_id) == token
            }

    async def _free(
        self, session: Session, gates: dict[str, Gate], changes: list[GateChange]
    ) -> int:
        if not (freeing := [change for change in changes if change.free]):
            return 0
        ids, paused = [], {row[0] for row in await session.fetch("SELECT queue FROM aqueue_paused")}
        for change in freeing:
            count = change.free
            rows = await self._held(session, change.key, count + 1)
            if any(queue in paused for _, queue in rows[:count]):
                rows = await self._held(session, change.key, count + FREE_AT_ONCE + 1)
                ends = [end for end, row in enumerate(rows, 1) if row[1] not in paused]
                count = min([*ends[count - 1 : count], count + FREE_AT_ONCE])
            gates[change.key].holding = len(rows) > count
            ids += [row[0] for row in rows[:count]]
        if ids:
            await session.execute(
                "UPDATE aqueue_jobs SET state = 'ready', gate = NULL WHERE id IN :ids", ids=ids
            )
        return len(ids)

    async def _held(self, session: Session, gate: str, limit: int) -> Sequence[Row]:
        return await session.fetch(
            "SELECT id, queue FROM aqueue_jobs "
            f"WHERE state = 'held' AND {self.indexes.gate} = :gate "
            f"ORDER BY {self.indexes.claim_order} LIMIT :limit FOR UPDATE",
            gate=gate,
            limit=limit,
        )

    async def _save(
        self, session: Session, gates: dict[str, Gate], changes: list[GateChange]
    ) -> None:
        endings, rows, unused = [], [], []
        for change in changes:
            for each in change.hold:
                held = Change("held", True, None, 1, None, bool(each.died), None, change.key)
                endings.append((each.id, each.token, held))
            if change.review_at is None:
                unused.append(change.key)
                continue
            rows.append(
                {
                    "gate": change.key,
                    "holders": msgspec.json.encode(change.holders),
                    "state": change.state,
                    "holding": bool(gates[change.key].holding or change.hold),
                    "review_at": change.review_at,
                }
            )
        if endings:
            await self.end_leases(session, endings)
        if rows:
            await session.execute_many(_SAVE, rows)
        if unused:
            await session.execute("DELETE FROM aqueue_gates WHERE gate IN :keys", keys=unused)
