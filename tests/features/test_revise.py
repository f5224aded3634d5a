"""`revise` against the plainest backend there could be, under any order of events."""

from collections import defaultdict

from hypothesis import given
from hypothesis import strategies as st

from aqueue import Limit
from aqueue.model.gates import Gate
from aqueue.model.job import Delivery
from aqueue.model.limits import revise

limits = st.builds(
    Limit, concurrent=st.integers(1, 3), key=st.sampled_from([None, "tenant"])
) | st.builds(
    Limit,
    rate=st.integers(1, 4),
    per=st.sampled_from([1, 60]),
    key=st.sampled_from([None, "tenant"]),
)
steps = st.one_of(
    st.tuples(st.just("push"), st.text("abc", min_size=1, max_size=8)),
    st.tuples(st.sampled_from(["claim", "finish", "crash"]), st.integers(1, 6)),
    st.tuples(st.just("wait"), st.sampled_from([0.004, 0.3, 0.999, 1, 7, 59.9])),
)


class World:
    def __init__(self, limits):
        self.rules = {rule.identity: rule for limit in limits for rule in limit.rules("job")}
        self.now = 1000.0
        self.gates, self.keys, self.running = {}, {}, []
        self.ready, self.held, self.starts = [], defaultdict(list), defaultdict(list)

    def push(self, tenants):
        for tenant in tenants:
            job = Delivery(1, 0, None, str(len(self.keys)), "job", "q", b"", b"", 1, 0, None)
            self.keys[job] = [rule.gate_key({"tenant": tenant}) for rule in self.rules.values()]
            self.ready.append(job)

    def claim(self, count):
        claimed, self.ready = self.ready[:count], self.ready[count:]
        keys = {key for job in claimed for key in self.keys[job]}
        held = self.revise(keys, [(job, self.keys[job]) for job in claimed])
        for job in claimed:
            if job not in held:
                self.running.append(job)
                for key in self.keys[job]:
                    self.starts[key].append(self.now)
        for key, rule in ((key, self.rules[key.partition(":")[0]]) for key in keys):
            if rule.per is None:
                used = sum(key in self.keys[job] for job in self.running)
                assert used == rule.size if key in held.values() else used <= rule.size
            else:
                assert sum(start + rule.per > self.now for start in self.starts[key]) <= rule.size

    def crash(self, count):
        ended, self.running = self.running[:count], self.running[count:]
        return ended

    def finish(self, count):
        self.revise({key for job in self.crash(count) for key in self.keys[job]})

    def wait(self, seconds):
        self.now += seconds
        due = [key for key, gate in self.gates.items() if gate.review_at <= self.now]
        self.revise(due, queues=["q"])

    def revise(self, keys, applicants=(), queues=None):
        live, shown, held = {job.id for job in self.running}, {}, {}
        for key in keys:
            gate = self.gates.get(key, Gate(key))
            holders = {job: token for job, token in gate.holders.items() if job in live}
            shown[key] = Gate(key, holders, gate.state, bool(self.held[key]), gate.review_at)
        changes = revise(self.now, shown, self.rules, applicants, queues)
        assert changes == revise(self.now, shown, self.rules, applicants, queues)
        for change in changes:
            line = self.held[change.key]
            self.ready += line[: change.free]
            line[:] = [*line[change.free :], *change.hold]
            assert held.keys().isdisjoint(change.hold)
            held |= dict.fromkeys(change.hold, change.key)
            if change.review_at is None:
                assert not line
                del self.gates[change.key]
            else:
                stored = Gate(change.key, change.holders, change.state, False, change.review_at)
                self.gates[change.key] = stored
        return held


@given(st.lists(limits, min_size=1, max_size=3), st.lists(steps, min_size=10, max_size=60))
def test_no_limit_is_passed_every_job_starts_and_no_gate_is_left(limits, steps):
    world = World(limits)
    for step, argument in steps:
        getattr(world, step)(argument)
    for _ in range(2 * len(world.keys) + 3):
        world.claim(1000)
        world.crash(1000)
        world.wait(61)
    assert not (world.ready or any(world.held.values()) or world.gates)
