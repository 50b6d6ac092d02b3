"""The verdict on made-up totals. These read no clock, so other tests may run beside them."""

import re

import pytest

from gradwire.trace.records import PHASES, Window
from gradwire.trace.verdict import Worker, judge


def worker(rank=0, steps=100, transfer_s=0.0, moved_bytes=0, **seconds):
    total = Window(0, steps, steps, 0, moved_bytes, transfer_s, {**dict.fromkeys(PHASES, 0.0), **seconds})
    return Worker(rank, "box", total)


NETWORK = {"transfer_s": 6, "moved_bytes": 1 << 30, "compute": 4, "communication": 6}
SLOW_LINK = NETWORK | {"compute": 1}


@pytest.mark.parametrize(
    ("workers", "facts", "expected"),
    [
        ([worker(steps=3, data=9)], {}, "too few steps"),
        ([worker(data=6, compute=4)], {"feed": "feeders", "feeders": 2}, "60% .* about 3 more feeders"),
        ([worker(data=6, compute=4)], {"feed": "service"}, "2.5x as many feeders"),
        (  # the wait for a peer that waits for data is a wait for data
            [worker(0, data=6, compute=4), worker(1, communication=6, compute=4)],
            {"feed": "feeders", "feeders": 2},
            r"58% of each step waits for data \(28% as communication",
        ),
        (
            [worker(0, data=6, compute=4), worker(1, communication=6, compute=4)],
            {"feed": "local"},
            "rank 0 on box is 2.5x slower.* its disk",
        ),
        (
            [worker(**NETWORK)],
            {"api": "gradwire", "one_host": True},
            r"step: try larger batches, or .*no_sync",
        ),
        ([worker(**NETWORK)], {"api": "horovod"}, "Compression.fp16.*backward_passes_per_step"),
        ([worker(**NETWORK)], {}, r"no_sync\(\)$"),
        ([worker(**SLOW_LINK)], {}, "or torch's local SGD or PowerSGD hook"),
        ([worker(**SLOW_LINK)], {"api": "gradwire"}, "bf16.*or DDP with torch's local SGD or PowerSGD"),
        ([worker(**SLOW_LINK)], {"one_host": True}, r"no_sync\(\)$"),
        ([worker(**NETWORK)], {"kvstore": "dist_sync", "workers": 2}, "more --servers.*dist_async"),
        ([worker(data=6, compute=4, recovery=5)], {"feed": "feeders", "feeders": 2}, "60% .* about 3 more"),
        (  # the breakdown says "communication 60%"
            [worker(transfer_s=3.6, communication=6, compute=4)],
            {},
            "communication takes 38% of each step, besides 22% spent waiting",
        ),
        (
            [worker(compute=9)],
            {"gloo": True, "workers": 2},
            "compute takes 100%.*includes Gloo's collectives",
        ),
        ([worker(recovery=5, compute=5)], {}, "recoveries take 50%"),
        ([worker(compute=9, data=1)], {"gpu": True}, "compute takes 90%.*NCCL"),
    ],
)
def test_the_remedy_fits_the_job(workers, facts, expected):
    assert re.search(expected, str(judge(workers, facts)))
