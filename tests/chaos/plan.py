"""Which faults strike, and where: a function of the seed."""

import itertools
import random
from typing import NamedTuple

SAMPLES, GLOBAL_BATCH, STEPS_PER_EPOCH = 58, 12, 5  # the last batch is short

STEP_PHASES = (
    "forward",
    "backward",
    "allreduce",
    "reduce-scatter",
    "sharded update",
    "commit",
    "commit ready",
    "commit confirmed",
    "between steps",
    "checkpoint",
)
RECOVERY_PHASES = ("recovery", "handover", "restore")


class Shape(NamedTuple):
    workers: int = 2
    servers: int = 2
    feeders: int = 1

    def count(self, role):
        return getattr(self, f"{role}s")


class Fault(NamedTuple):
    """Strikes the process `role` `rank` when worker `witness` reaches `phase` of `step`.

    A partition cuts off that process's whole host. A fault in a recovery has the step of the fault before.
    """

    kind: str
    role: str
    rank: int
    step: int
    phase: str
    witness: int

    def __str__(self):
        return (
            f"{self.kind} {self.role} {self.rank} at step {self.step}, {self.phase} of worker {self.witness}"
        )


def draw(seed, count, shape, *, partitions):
    """Phases and victims are dealt like cards, so that a short plan already has many of each."""
    rng = random.Random(seed)

    def deck(cards):
        return (card for _ in itertools.count() for card in rng.sample(cards, len(cards)))

    phases, recovery_phases = deck(STEP_PHASES), deck(RECOVERY_PHASES)
    roles = deck(["worker"] * 3 + ["server", "feeder"])
    kinds = deck(["kill"] * 3 + ["freeze"] + ["partition"] * 2 * partitions)
    places = deck([0, 0, *range(1, STEPS_PER_EPOCH), STEPS_PER_EPOCH - 1])
    faults = []
    while len(faults) < count:
        last = faults[-1] if faults else None
        kind, role = next(kinds), next(roles)
        rank = rng.randrange(shape.count(role))
        if last and last.role != "feeder" and last.phase in STEP_PHASES and rng.random() < 0.3:
            # A recovery that returns to a checkpoint has no later phases.
            in_memory = last.role == "worker" and last.kind != "partition"
            step, phase = last.step, next(recovery_phases) if in_memory else "recovery"
        else:
            phase = next(phases)
            place = STEPS_PER_EPOCH - 1 if phase == "checkpoint" else next(places)
            earliest = last.step + 3 if last else 1  # by then, the fault before has had its effect
            step = earliest + (place - earliest) % STEPS_PER_EPOCH
        witness = rank if role == "worker" else rng.randrange(shape.workers)
        faults.append(Fault(kind, role, rank, step, phase, witness))
    return faults


def epochs_for(faults):
    return (faults[-1].step + 3) // STEPS_PER_EPOCH + 1
