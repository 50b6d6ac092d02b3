"""The options for a run's records."""

import os
from collections.abc import Mapping
from dataclasses import dataclass

from gradwire.job.variables import Variables


@dataclass(frozen=True, kw_only=True)
class RecordingOptions:
    record: bool = True
    progress: bool = True
    tensorboard: bool = False
    runs_dir: str = "gradwire-runs"
    keep_runs: int = 20  # 0 keeps all
    # Given by the launcher. Under other engines the workers agree on one.
    run_name: str = ""

    @classmethod
    def from_environment(cls, environ: Mapping[str, str] | None = None) -> "RecordingOptions":
        variables = Variables(os.environ if environ is None else environ)
        return cls(
            record=variables.flag("GRADWIRE_RECORD", default=cls.record),
            progress=variables.flag("GRADWIRE_PROGRESS", default=cls.progress),
            tensorboard=variables.flag("GRADWIRE_TENSORBOARD"),
            runs_dir=variables.text("GRADWIRE_RUNS_DIR", cls.runs_dir),
            keep_runs=variables.count("GRADWIRE_KEEP_RUNS", cls.keep_runs),
            run_name=variables.text("GRADWIRE_RUN_NAME", ""),
        )

    def to_environment(self) -> dict[str, str]:
        return {f"GRADWIRE_{name.upper()}": str(value) for name, value in vars(self).items()}
