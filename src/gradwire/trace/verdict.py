"""Says what holds a job back, and what to do about it. `docs/profiling.md` lists the rules."""

import math
import statistics
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

from gradwire.trace.records import PHASES, Window

MIN_STEPS = 5
# A cause is worth naming from this share of the time.
_NOTABLE = 0.2
_VISIBLE = 0.02
_SLOWER = 1.3
# From this share on, halving the bytes would still leave the link as the largest cost.
_LINK_BOUND = 0.67
# Pairing a collective takes up to about this long even when no rank is late.
_LATENCY_S = 0.002


@dataclass(frozen=True)
class Worker:
    """All that the processes of one rank have recorded."""

    rank: int
    host: str
    total: Window

    def per_step(self, *phases: str) -> float:
        return sum(self.total.seconds[phase] for phase in phases) / self.total.steps


class Verdict(NamedTuple):
    finding: str
    remedy: str

    def __str__(self) -> str:
        return f"{self.finding}: {self.remedy}"


def shares_of(totals: Sequence[Window]) -> dict[str, float]:
    """Each phase's part of the job's time. A replacement misses most of the recovery that it is for."""
    longest = max(totals, key=lambda total: total.duration_s)
    recovery = longest.seconds["recovery"] / longest.duration_s
    whole = sum(totals, Window())
    training_s = whole.duration_s - whole.seconds["recovery"]
    scale = (1 - recovery) / training_s if training_s > 0 else 0.0
    return {phase: recovery if phase == "recovery" else whole.seconds[phase] * scale for phase in PHASES}


def judge(workers: Sequence[Worker], facts: Mapping[str, Any]) -> Verdict:
    """Of the causes that take a notable share of the time, names the largest."""
    workers = [worker for worker in workers if worker.total.steps >= MIN_STEPS]
    total = sum((worker.total for worker in workers), Window())
    if not total.duration_s:
        return Verdict("too few steps to judge", f"run more than {MIN_STEPS}")
    shares = shares_of([worker.total for worker in workers])

    # A rank that is early waits inside a collective. That time belongs to whatever made the others late.
    waited_s = total.seconds["communication"]
    late_s = 0.0 if facts.get("kvstore") else waited_s - total.transfer_s - _LATENCY_S * total.steps
    lateness = shares["communication"] * late_s / waited_s if late_s > 0 else 0.0
    shares["communication"] -= lateness
    straggler = _straggler(workers, facts)
    if straggler is not None and straggler[0] >= _NOTABLE:
        return straggler[1]
    # A finding's share must be reconciled with the breakdown's, which counts all waits as communication.
    moved = f"{lateness / (1 - shares['recovery']):.0%}" if lateness >= _VISIBLE else None
    is_data_late = shares["data"] >= lateness / 2
    if is_data_late:
        shares["data"], lateness = shares["data"] + lateness, 0.0

    candidates = {**shares, "imbalance": lateness, "compute": 0.0}
    cause = max(candidates, key=candidates.__getitem__)
    if candidates[cause] < _NOTABLE:
        return _compute(shares["compute"] / (1 - shares["recovery"]), total, facts)
    share = candidates[cause]
    if cause not in ("checkpoint", "recovery"):
        share /= 1 - shares["recovery"]  # of a step, and no longer of the job's time
    percent = f"{share:.0%}"
    if cause == "data":
        aside = f" ({moved} as communication, for a worker that does)" if moved and is_data_late else ""
        return Verdict(f"{percent} of each step waits for data{aside}", _more_data(share, facts))
    if cause == "communication":
        aside = f", besides {moved} spent waiting in it for late workers" if moved else ""
        return Verdict(
            f"communication takes {percent} of each step{aside}", _less_communication(share, total, facts)
        )
    if cause == "optimizer":
        return Verdict(f"the optimizer takes {percent} of each step", _cheaper_update(facts))
    if cause == "checkpoint":
        remedy = "save and commit less often, or save with background=True"
        return Verdict(f"checkpoints take {percent} of the time", remedy)
    if cause == "recovery":
        remedy = "remove the causes, which `gradwire report` lists, or shorten the script's start"
        return Verdict(f"recoveries take {percent} of the time", remedy)
    return Verdict(
        f"{percent} of each step waits for whichever worker is late",
        "give all workers batches of equal cost, and cores of their own",
    )


def _straggler(workers: Sequence[Worker], facts: Mapping[str, Any]) -> tuple[float, Verdict] | None:
    """The slowest worker, if it stands out, and the share of its step that it would save by keeping up."""
    if len(workers) < 2:
        return None
    own = ("data", "compute", "optimizer")
    slowest = max(workers, key=lambda worker: worker.per_step(*own))

    def usual(*phases: str) -> float:
        return statistics.median(worker.per_step(*phases) for worker in workers if worker is not slowest)

    slow_s, usual_s = slowest.per_step(*own), usual(*own)
    if not 0 < usual_s * _SLOWER <= slow_s:
        return None
    phase = max(own, key=lambda phase: slowest.per_step(phase) - usual(phase))
    # Workers share their feeders, so one that waits longer is only the last in the queue.
    if phase == "data" and facts.get("feed") in ("feeders", "service"):
        return None
    finding = f"rank {slowest.rank} on {slowest.host} is {slow_s / usual_s:.1f}x slower than the rest"
    if phase == "data":
        remedy = "it waits longer for data, so check its disk and its share of the files"
    else:
        remedy = "check that it has no more work than they have, and that nothing else uses its cores or GPU"
    return (slow_s - usual_s) / slowest.per_step(*PHASES), Verdict(finding, remedy)


def _more_data(share: float, facts: Mapping[str, Any]) -> str:
    # To keep up, batches must come this many times as fast as they do.
    speedup = 1 / max(1 - share, 0.01)
    source = facts.get("feed")
    if source == "service":
        return f"about {speedup:.1f}x as many feeders in the feed service would remove that"
    if source == "feeders" and facts.get("feeders"):
        more = math.ceil(round(facts["feeders"] * (speedup - 1), 2))
        return f"about {more} more {_feeders(more)} would remove that (--feeders {facts['feeders'] + more})"
    # A worker that makes its own batches is a feeder for `share` of the time.
    needed = math.ceil(facts.get("workers", 1) * share * speedup)
    if source is None:
        return "raise the DataLoader's num_workers, or use gw.Feed with --feeders"
    return f"about {needed} {_feeders(needed)} would remove that (--feeders {needed})"


def _feeders(count: int) -> str:
    return "feeder" if count == 1 else "feeders"


def _less_communication(share: float, total: Window, facts: Mapping[str, Any]) -> str:
    # Casting costs as much as a copy through shared memory, and small messages are bound by latency.
    bound_by_network = not facts.get("one_host") and total.moved_bytes > total.steps << 18
    if facts.get("kvstore"):
        remedies = ["larger batches"]
        if bound_by_network:
            remedies += ["more --servers", "2-bit gradient compression"]
        if facts["kvstore"] != "dist_async" and facts.get("workers", 1) > 1:
            remedies.append("dist_async")
    else:
        api = facts.get("api")
        accumulation = "backward_passes_per_step" if api == "horovod" else "no_sync()"
        remedies = ["larger batches", f"accumulating gradients with {accumulation}"]
        if bound_by_network and api and not facts.get("compression"):
            remedies.insert(0, "hvd.Compression.fp16" if api == "horovod" else 'compression="bf16"')
        if bound_by_network and share >= _LINK_BOUND and not facts.get("shard"):
            remedies.append(f"{'torch' if api is None else 'DDP with torch'}'s local SGD or PowerSGD hook")
    return f"try {', or '.join(remedies)}"


def _cheaper_update(facts: Mapping[str, Any]) -> str:
    if facts.get("api") == "gradwire" and facts.get("workers", 1) > 1 and not facts.get("shard"):
        return "try shard=True, which divides that work among the workers"
    if facts.get("kvstore") or facts.get("fused"):
        return "try larger batches"
    return "try fused=True if the optimizer has it, or larger batches"


def _compute(share: float, total: Window, facts: Mapping[str, Any]) -> Verdict:
    if facts.get("gpu"):
        remedy = "that includes waiting for the GPU and for NCCL, which torch.profiler tells apart"
    elif facts.get("gloo") and facts.get("workers", 1) > 1 and not total.moved_bytes:
        remedy = "that includes Gloo's collectives, which gw.init_process_group() would time and speed up"
    else:
        remedy = "more workers or a faster model would help most"
    return Verdict(f"compute takes {share:.0%} of each step", remedy)
