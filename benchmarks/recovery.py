"""What surviving failures costs: the pause after a kill, a commit at every step, and memory."""

import argparse
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil
import torch
import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import gradwire as gw
from benchmarks.harness import duration, in_turns, print_table
from benchmarks.workloads import WORKLOADS
from gradwire.membership.status import read_status

STEPS_BETWEEN_KILLS = 3
FORMS = ["DistributedOptimizer", "sharded", "DDP", "FSDP2"]
GRADWIRE = ["gradwire.cli", "run"]
TORCHRUN = ["torch.distributed.run", "--standalone", "--local-addr", "127.0.0.1"]


class Killer:
    """Kills the last worker every few steps, and notes when worker 0 has next finished a step."""

    def __init__(self, folder: Path, kills: int) -> None:
        self.steps = (kills + 1) * STEPS_BETWEEN_KILLS
        self._folder = folder

    def is_due(self, step: int) -> bool:
        return step > 0 and step % STEPS_BETWEEN_KILLS == 0

    def before(self, step: int, rank: int, workers: int) -> None:
        path = self._folder / f"killed-{step}"
        if self.is_due(step) and rank == workers - 1 and not path.exists():
            while "AWAIT_SPARE" in os.environ and not has_waiting_spare():
                time.sleep(0.1)
            path.write_text(str(time.monotonic()))
            os.kill(os.getpid(), signal.SIGKILL)

    def after(self, step: int, rank: int) -> None:
        if self.is_due(step) and rank == 0:
            pause_s = time.monotonic() - float((self._folder / f"killed-{step}").read_text())
            with open(self._folder / "recoveries", "a") as file:
                print(json.dumps({"pause_s": pause_s, **footprint()}), file=file)


def has_waiting_spare() -> bool:
    launcher = psutil.Process().parents()[1]
    return any(spare["waits_at"] for spare in read_status(launcher.pid)["spares"])


def footprint() -> dict[str, float]:
    """Of worker 0, and of the processes above it: its agent and the launcher."""
    worker = psutil.Process()
    return {
        "worker 0, MB": worker.memory_info().rss / 1e6,
        "worker 0, open files": worker.num_fds(),
        "worker 0, threads": worker.num_threads(),
        "agent and launcher, MB": sum(parent.memory_info().rss for parent in worker.parents()[:2]) / 1e6,
    }


def elastic_step(name: str, form: str = FORMS[0]) -> tuple[Any, gw.State]:
    workload = WORKLOADS[name]
    model = workload.model()
    if form == "DDP":
        gw.init_process_group()
        model = DistributedDataParallel(model, gradient_as_bucket_view=True)
    elif form == "FSDP2":
        from torch.distributed.fsdp import fully_shard

        gw.init_process_group()
        fully_shard(model, mesh=dist.init_device_mesh("cpu", (gw.size(),)))
    optimizer = workload.optimizer(model.parameters(), fused=True)
    if form in ("DistributedOptimizer", "sharded"):
        optimizer = gw.DistributedOptimizer(optimizer, model, shard=form == "sharded")
    return workload.step(model, optimizer), gw.State(model=model, optimizer=optimizer, step=0)


def gradwire_worker(name: str, killer: Killer) -> None:
    step, state = elastic_step(name)

    @gw.elastic
    def train(state: gw.State) -> None:
        while state.step < killer.steps:
            killer.before(state.step, gw.rank(), gw.size())
            step()
            killer.after(state.step, gw.rank())
            state.step += 1
            state.commit()

    train(state)


def torchrun_worker(name: str, killer: Killer, checkpoint: Path) -> None:
    """The best case for a restart: the checkpoint is in the page cache, and no step has to be repeated."""
    # Gloo would otherwise read the addresses of the attempt before.
    store, rank, workers = next(dist.rendezvous("env://"))
    store = dist.PrefixStore(os.environ["TORCHELASTIC_RESTART_COUNT"], store)
    dist.init_process_group("gloo", store=store, rank=rank, world_size=workers)
    workload = WORKLOADS[name]
    model = workload.model()
    optimizer = workload.optimizer(model.parameters(), fused=True)
    first = 0
    if checkpoint.exists():
        first, weights, moments = torch.load(checkpoint)
        model.load_state_dict(weights)
        optimizer.load_state_dict(moments)
    step = workload.step(DistributedDataParallel(model, gradient_as_bucket_view=True), optimizer)
    for number in range(first, killer.steps):
        if killer.is_due(number) and number > first:
            if rank == 0:
                torch.save((number, model.state_dict(), optimizer.state_dict()), checkpoint)
            dist.barrier()
        killer.before(number, rank, workers)
        step()
        killer.after(number, rank)
    dist.destroy_process_group()


def recoveries(launcher: Sequence[object], name: str, kills: int) -> list[dict[str, float]]:
    with tempfile.TemporaryDirectory() as folder:
        # By its path, as a script that opens with its imports. The package would set a variable first.
        worker = [__file__, "--as-worker", folder, "--workloads", name, "--kills", kills]
        done = subprocess.run(
            [sys.executable, "-m", *map(str, [*launcher, *worker])],
            env=os.environ | {"OMP_NUM_THREADS": "1", "GLOO_SOCKET_IFNAME": "lo", "PYTHONPATH": os.getcwd()},
            capture_output=True,
            text=True,
            timeout=120 + 60 * kills,
        )
        if done.returncode:
            sys.exit(done.stderr)
        return [json.loads(line) for line in Path(folder, "recoveries").read_text().splitlines()]


def report_pauses(names: list[str], kills: int, only: str = "") -> None:
    replacing = [*GRADWIRE, "-n", 2, "--max-restarts", kills]
    launchers = {
        f"gradwire, shrinking from {kills + 1} workers": [*GRADWIRE, "-n", kills + 1, "--min-workers", 1],
        "gradwire, replacing 1 of 2": replacing,
        "gradwire, with a spare": [*replacing, "--spares", 1, "-e", "AWAIT_SPARE=1"],
        "torchrun, restarting 2": [*TORCHRUN, "--nproc-per-node", 2, "--max-restarts", kills],
    }
    rows = []
    for label, launcher in launchers.items():
        if only not in label:
            continue
        pauses = [[one["pause_s"] for one in recoveries(launcher, name, kills)] for name in names]
        rows.append([label, *(f"{duration(statistics.median(p))} ({duration(max(p))})" for p in pauses)])
    print_table(["From the kill to the end of the next step: median (longest)", *names], rows)


def time_commits(names: list[str], forms: list[str], turns: int) -> dict[tuple[str, str], dict[str, float]]:
    torch.set_num_threads(1)

    @gw.elastic
    def measure(state: gw.State, step: Any, calls: int) -> dict[str, float]:
        contenders = {"step": step, "both": lambda: (step(), state.commit())}
        return in_turns(contenders, calls=calls, turns=turns, between=gw.barrier)

    times = {}
    for name in names:
        for form in forms:
            step, state = elastic_step(name, form)
            times[name, form] = measure(state, step, WORKLOADS[name].steps_per_turn)
    return times


def report_commits(names: list[str], forms: list[str], turns: int) -> None:
    # A job that cannot recover would make no copies.
    times = gw.run(lambda: time_commits(names, forms, turns), workers=2, max_restarts=1)[0]
    rows = [
        [name, form, duration(t["step"]), duration(t["both"]), f"{t['both'] / t['step'] - 1:+.1%}"]
        for (name, form), t in times.items()
    ]
    print_table(["Workload", "Form", "Step", "Step and commit", "Cost"], rows)


def report_memory(name: str, kills: int) -> None:
    samples = recoveries([*GRADWIRE, "-n", 2, "--max-restarts", kills], name, kills)
    shown = sorted({0, *range(9, kills, 10), kills - 1})
    rows = [[what, *(f"{samples[i][what]:.0f}" for i in shown)] for what in footprint()]
    print_table([f"{name}, after replacement", *(str(i + 1) for i in shown)], rows)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "parts", nargs="*", default=["pause", "commit", "memory"], help="pause, commit, memory"
    )
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["cnn", "wide"])
    parser.add_argument("--forms", nargs="+", choices=FORMS, default=FORMS, help="of training, for commit")
    parser.add_argument("--kills", type=int, help="default: 3 for pause, 50 for memory")
    parser.add_argument("--only", default="", help="for pause: a word of one row, such as spare")
    parser.add_argument("--turns", type=int, default=9)
    parser.add_argument("--as-worker", type=Path, help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.as_worker:
        killer = Killer(args.as_worker, args.kills)
        if "GRADWIRE_COORDINATOR" not in os.environ:
            torchrun_worker(args.workloads[0], killer, args.as_worker / "checkpoint")
        else:
            gradwire_worker(args.workloads[0], killer)
        return
    reports = {
        "commit": lambda: report_commits(args.workloads, args.forms, args.turns),
        "pause": lambda: report_pauses(args.workloads, args.kills or 3, args.only),
        "memory": lambda: report_memory(args.workloads[0], args.kills or 50),
    }
    if unknown := set(args.parts) - set(reports):
        parser.error(f"there is no part {min(unknown)!r}; choose from {', '.join(reports)}")
    for part in args.parts:
        reports[part]()


if __name__ == "__main__":
    main()
