"""Which jobs run, and which faults strike them where: a function of the seed."""

import itertools
import random
from typing import NamedTuple

SAMPLES, GLOBAL_BATCH, STEPS_PER_EPOCH = 58, 12, 5  # the last batch is short

_STEP_PHASES = (
    "forward",
    "backward",
    "commit",
    "commit ready",
    "commit copy",
    "commit confirmed",
    "between steps",
    "checkpoint",
)
_OWN_PHASES = ("allreduce", "reduce-scatter", "sharded update")
RECOVERY_PHASES = ("recovery", "handover", "restore")

# In 100 faults. Those that wait for a time limit, or start the whole job again, cost the most and are rare.
KINDS = {
    "kill": 42,  # at a phase
    "timed kill": 42,  # after a random delay, wherever the victim is by then
    "freeze": 3,
    "stuck thread": 5,
    "hung read": 2,
    "suspension": 1,  # of the whole job, for longer than all its limits
    "host pause": 1,
    "SIGTERM": 1,  # and then the same command again
    "start-up kill": 1,
    "last save kill": 1,
    "partition": 30,  # only between hosts
}
_ONLY_ON_ONE_HOST = ("suspension", "host pause", "SIGTERM")
_LOSSES = ("kill", "timed kill", "freeze", "stuck thread", "partition")
# About two steps, and about one recovery.
_STEP_DELAY_S, _RECOVERY_DELAY_S = 0.08, 0.8


class Shape(NamedTuple):
    model: str = "gradwire"  # with tables and gw.DistributedOptimizer; or "ddp" or "fsdp2"
    workers: int = 2
    servers: int = 2
    feeders: int = 1
    spares: int = 0
    replicas: int = 1

    def count(self, role):
        return getattr(self, f"{role}s")

    def keeps_commits(self, lost_roles):
        """Whether every shard outlives these losses."""
        holder = "server" if self.servers else "worker" if self.model == "gradwire" else None
        return list(lost_roles).count(holder) < self.replicas


SHAPES = {
    "plain": Shape(),
    "spares": Shape(workers=3, servers=1, feeders=2, spares=1),
    "replicas": Shape(replicas=2),
    "worker-shards": Shape(workers=3, servers=0, feeders=0, replicas=2),
    "ddp": Shape("ddp", servers=0, spares=1),
    "fsdp2": Shape("fsdp2", servers=0, feeders=0),
}


class Fault(NamedTuple):
    """Strikes the process `role` `rank`, `delay_s` after worker `witness` reaches `phase` of `step`.

    It waits for a later step if the job has yet to recover from the fault before, unless it `follows` that
    one, in its recovery. A partition cuts off the process's whole host.
    """

    kind: str
    role: str
    rank: int
    step: int
    phase: str | None  # None: as soon as the fault before has struck
    witness: int
    delay_s: float = 0.0
    follows: bool = False

    def __str__(self):
        place = f"{self.phase} of worker {self.witness}" if self.phase else "the fault before"
        delay = f"{1000 * self.delay_s:.0f} ms after " if self.delay_s else ""
        return f"{self.kind}: {self.role} {self.rank} at step {self.step}, {delay}{place}"


def kinds_for(shape, *, hosts):
    unfit = {*(_ONLY_ON_ONE_HOST if hosts else ["partition"]), *([] if shape.feeders else ["hung read"])}
    return [kind for kind in KINDS if kind not in unfit]


def draw(seed, count, shape, kinds):
    """Kinds, phases and victims are dealt like cards, so that a short plan already has many of each."""
    rng = random.Random(seed)

    def deck(cards):
        return (card for _ in itertools.count() for card in rng.sample(cards, len(cards)))

    def loss(kind, role, step, phase, **timing):
        rank = rng.randrange(shape.count(role))
        witness = rank if role == "worker" else rng.randrange(shape.workers)
        return Fault(kind, role, rank, step, phase, witness, **timing)

    opening, closing = (["start-up kill"] if "start-up kill" in kinds else []), "last save kill" in kinds
    kinds = [kind for kind in kinds if kind not in ("start-up kill", "last save kill")]
    # Each kind comes once before any comes again.
    dealt = itertools.chain(rng.sample(kinds, len(kinds)), deck([k for k in kinds for _ in range(KINDS[k])]))
    phases = deck([*_STEP_PHASES, *(_OWN_PHASES if shape.model == "gradwire" else ["collective"] * 3)])
    recovery_phases = deck(RECOVERY_PHASES)
    roles = deck([r for r in ["worker"] * 10 + ["server"] * 3 + ["feeder", "spare"] if shape.count(r)])
    places = deck([0, 0, *range(1, STEPS_PER_EPOCH), STEPS_PER_EPOCH - 1])

    first_role = "server" if shape.servers and rng.random() < 0.5 else "worker"
    faults = [loss(kind, first_role, 0, "start-up") for kind in opening]
    while kinds and len(faults) < count - closing:
        last, kind = faults[-1] if faults else None, next(dealt)
        role = next(roles) if kind in _LOSSES else "feeder" if kind == "hung read" else "worker"
        if kind == "stuck thread" or (role == "spare" and "kill" not in kind):
            role = "worker"
        can_follow = last and last.kind in _LOSSES and last.role in ("worker", "server") and not last.follows
        # That could kill the stuck worker itself, or the only one that waits for it.
        can_follow = can_follow and (last.kind, kind) != ("stuck thread", "timed kill")
        if can_follow and kind in _LOSSES and role != "spare" and rng.random() < 0.3:
            if kind == "timed kill":
                delay_s = rng.uniform(0.001, _RECOVERY_DELAY_S)
                faults.append(loss(kind, role, last.step, None, delay_s=delay_s, follows=True))
            else:
                # A recovery that returns to a checkpoint has no later phases.
                in_memory = shape.keeps_commits([last.role]) and last.kind != "partition"
                phase = next(recovery_phases) if in_memory else "recovery"
                faults.append(loss(kind, role, last.step, phase, follows=True))
            continue
        phase = next(phases) if kind in ("kill", "freeze", "stuck thread", "partition") else "forward"
        place = {"checkpoint": STEPS_PER_EPOCH - 1}.get(phase, 1 if kind == "SIGTERM" else next(places))
        # By then the fault before has had its effect, and SIGTERM finds a best checkpoint to leave alone.
        earliest = max(last.step + 3 if last else 1, STEPS_PER_EPOCH * (kind == "SIGTERM"))
        step = earliest + (place - earliest) % STEPS_PER_EPOCH
        delay_s = rng.uniform(0.001, _STEP_DELAY_S) if kind == "timed kill" else 0.0
        faults.append(loss(kind, role, step, phase, delay_s=delay_s))
    if closing:
        faults.append(loss("last save kill", "worker", faults[-1].step + 3 if faults else 1, "last save"))
    return faults


def epochs_for(faults):
    """With room for a few faults that strike late."""
    return faults[-1].step // STEPS_PER_EPOCH + 3
