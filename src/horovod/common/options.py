"""The `HOROVOD_*` variables that give a worker its place, and those that each `init` reads."""

import os
from dataclasses import dataclass, replace

from gradwire.job import Settings, Slot, Variables

LOG_LEVELS = {
    "TRACE": "DEBUG",
    "DEBUG": "DEBUG",
    "INFO": "INFO",
    "WARNING": "WARNING",
    "ERROR": "ERROR",
    "FATAL": "CRITICAL",
}


@dataclass(frozen=True, kw_only=True)
class Options:
    settings: Settings
    dynamic_process_sets: bool
    timeline_path: str | None
    mark_cycles: bool
    fusion_threshold_bytes: int
    cycle_s: float

    @classmethod
    def from_environment(cls) -> "Options":
        variables = Variables(os.environ)
        timeline = variables.text("HOROVOD_TIMELINE", "DYNAMIC")
        return cls(
            settings=_adjusted(Settings.from_environment(), variables),
            dynamic_process_sets=variables.flag("HOROVOD_DYNAMIC_PROCESS_SETS"),
            timeline_path=None if timeline == "DYNAMIC" else timeline,
            mark_cycles=variables.flag("HOROVOD_TIMELINE_MARK_CYCLES"),
            fusion_threshold_bytes=variables.count("HOROVOD_FUSION_THRESHOLD", 128 << 20),
            cycle_s=variables.seconds("HOROVOD_CYCLE_TIME", 1) / 1000,
        )


def place_variables(slot: Slot, size: int) -> dict[str, str]:
    names = ("rank", "local_rank", "local_size", "cross_rank", "cross_size")
    return {"HOROVOD_SIZE": str(size)} | {
        f"HOROVOD_{name.upper()}": str(getattr(slot, name)) for name in names
    }


def _adjusted(settings: Settings, variables: Variables) -> Settings:
    warning_s = variables.seconds("HOROVOD_STALL_CHECK_TIME_SECONDS", settings.stall_warning_s)
    timeout_s = variables.seconds("HOROVOD_STALL_SHUTDOWN_TIME_SECONDS", settings.stall_timeout_s or 0)
    if variables.flag("HOROVOD_STALL_CHECK_DISABLE"):
        warning_s = timeout_s = 0
    if "HOROVOD_LOG_LEVEL" in variables:
        level = LOG_LEVELS[variables.choice("HOROVOD_LOG_LEVEL", list(LOG_LEVELS), "WARNING")]
        settings = replace(settings, log_level=level)
    return replace(settings, stall_warning_s=warning_s, stall_timeout_s=timeout_s or None)
