"""How many cores a process can keep busy."""

import contextlib
import os


def usable_cores() -> int:
    """The cores that this process may use, under its affinity and its container's quota.

    Every call reads files, so keep the answer rather than ask at each step.
    """
    cores = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    for names in (["cpu.max"], ["cpu/cpu.cfs_quota_us", "cpu/cpu.cfs_period_us"]):
        with contextlib.suppress(OSError, ValueError):
            words: list[str] = []
            for name in names:
                with open(f"/sys/fs/cgroup/{name}") as file:
                    words += file.read().split()
            quota, period = map(int, words)
            if quota > 0:
                cores = min(cores, max(1, quota // period))
    return cores
