"""Runs `job` on network namespaces, ends the last host at a step, and compares with one process."""

import contextlib
import os
import signal
import sys

import torch

from tests.scale import job
from tests.support.hosts import Network
from tests.support.jobs import finish, started, wait_until


def run(folder, workers_by_host, *, shard, timeout_s):
    """Gives each call of the elastic function, as its step and size, and the largest error of a weight."""
    hosts = [f"host{number}:{workers}" for number, workers in enumerate(workers_by_host)]
    for number in (1, -1):
        hosts[number] += ":servers=1:feeders=1"
    survivors = sum(workers_by_host[:-1])
    flags = ["--hosts", ",".join(hosts), "--min-workers", survivors, "--max-restarts", 16, "--replicas", 2]
    script = ["-m", "tests.scale.job", folder, "sharded" if shard else "whole"]
    with Network(len(hosts)) as network:
        network.start_sshd()
        command = network[0].command(sys.executable, "-m", "gradwire.cli", "run", *flags, *script)
        with started(command, env={"GRADWIRE_RUNS_DIR": folder / "runs"}) as launcher:
            wait_until(
                lambda: (folder / "due").exists() or launcher.poll() is not None, "the step", timeout_s
            )
            for pid in network[-1].pids():
                with contextlib.suppress(ProcessLookupError):
                    os.kill(pid, signal.SIGKILL)
            outcome = finish(launcher, timeout_s).succeeded()
    (weights, starts), expected = torch.load(folder / "result.pt"), job.in_one_process()
    assert weights.keys() == expected.keys()
    assert not torch.equal(expected["weight"], job.first_rows()), "the table must have learnt"
    return starts, max(float((weights[name] - expected[name]).abs().max()) for name in expected), outcome
