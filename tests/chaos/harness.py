"""Runs the job twice, with and without faults, and compares the ends bit for bit."""

import contextlib

from tests.chaos.plan import STEPS_PER_EPOCH, epochs_for
from tests.chaos.run import Run, require_identical
from tests.chaos.saboteur import Saboteur
from tests.support.hosts import Network


@contextlib.contextmanager
def hosts_for(shape):
    """One for the launcher, one for each worker, one for the servers and one for the feeders."""
    with Network(shape.workers + 3) as network:
        network.start_sshd()
        yield network


def launch(folder, shape, epochs, *options, network=None, on_point=None):
    arguments = ["--epochs", epochs]
    if network is None:
        counts = ["-n", shape.workers, "--servers", shape.servers, "--feeders", shape.feeders]
        return Run(folder, [*counts, *options], arguments, on_point=on_point).finish()
    slots = [*["1"] * shape.workers, f"servers={shape.servers}", f"feeders={shape.feeders}"]
    hosts = ",".join(f"host{index}:{slot}" for index, slot in enumerate(slots, 1))
    return Run(
        folder, ["-H", hosts, *options], arguments, on_point=on_point, wrap=network[0].command
    ).finish()


def survive(folder, shape, faults, *, evict_after_s, network=None, reference=None):
    """Raises unless every fault fires and changes nothing. Returns the run and its saboteur."""
    epochs = reference.steps()[-1].step // STEPS_PER_EPOCH + 1 if reference else epochs_for(faults)
    reference = reference or launch(folder / "undisturbed", shape, epochs, network=network)
    saboteur = Saboteur(faults, network)
    options = ["--max-restarts", len(faults) * sum(shape), "--evict-after", evict_after_s]
    run = launch(folder / "disturbed", shape, epochs, *options, network=network, on_point=saboteur)
    saboteur.verify(run)
    require_identical(run, reference)
    return run, saboteur
