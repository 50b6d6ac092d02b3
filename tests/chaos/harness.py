"""Runs the job twice, with and without faults, and compares every loss and the ends, bit for bit."""

import contextlib
from typing import NamedTuple

from gradwire.membership.protocol import CHECKPOINTED_STATUS
from tests.chaos.plan import STEPS_PER_EPOCH
from tests.chaos.run import Run, require_identical
from tests.chaos.saboteur import Saboteur
from tests.support.hosts import Network


class Limits(NamedTuple):
    """A healthy process that exceeds one, on a machine that is too busy, fails the run."""

    evict_after_s: float = 3
    stall_timeout_s: float = 8


@contextlib.contextmanager
def hosts_for(shape):
    """One for the launcher, one for each worker, one for the servers and one for the feeders."""
    with Network(shape.workers + 3) as network:
        network.start_sshd()
        yield network


def prepare(folder, shape, epochs, *options, network=None, on_point=None):
    arguments = ["--epochs", epochs, "--model", shape.model]
    if network is None:
        counts = ["-n", shape.workers, "--servers", shape.servers, "--feeders", shape.feeders]
        return Run(folder, [*counts, *options], arguments, on_point=on_point)
    others = [f"{role}s={shape.count(role)}" for role in ("server", "feeder") if shape.count(role)]
    hosts = ",".join(f"host{index}:{slot}" for index, slot in enumerate([*["1"] * shape.workers, *others], 1))
    return Run(folder, ["-H", hosts, *options], arguments, on_point=on_point, wrap=network[0].command)


def survive(folder, shape, faults, reference, limits, *, network=None, on_strike=lambda fault: None):
    """Raises unless every fault fires and changes nothing. `reference` is a finished, undisturbed run."""
    saboteur = Saboteur(shape, faults, suspension_s=max(limits) + 1, network=network, on_strike=on_strike)
    losses = reference.losses()

    def on_point(run, point):
        if point.phase == "between steps":
            expected = losses[point.step, point.rank]
            assert point.detail == expected, f"the loss should be {expected}: {point}\n{run.log[-6000:]}"
        return saboteur(run, point)

    options = ["--max-restarts", 10 * len(faults), "--evict-after", limits.evict_after_s]
    options += ["--stall-timeout", limits.stall_timeout_s]
    options += ["--spares", shape.spares] if shape.spares else []
    options += ["--replicas", shape.replicas] if shape.replicas > 1 else []
    epochs = reference.steps()[-1].step // STEPS_PER_EPOCH + 1
    run = prepare(folder, shape, epochs, *options, network=network, on_point=on_point)
    for _ in range(sum(fault.kind == "SIGTERM" for fault in faults)):
        saboteur.check_stop(run.finish(CHECKPOINTED_STATUS))
    saboteur.verify(run.finish())
    require_identical(run, reference)
