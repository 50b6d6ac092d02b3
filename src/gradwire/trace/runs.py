"""The folders of runs: their names, and the removal of old ones."""

import contextlib
import re
import secrets
import shutil
import time
from pathlib import Path

# A live worker touches its file more often than this.
QUIET_S = 600.0
REPORT_FILE, TRACE_FILE, TENSORBOARD_FOLDER = "report.html", "trace.json", "tensorboard"

_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")


def new_run_name() -> str:
    """Names sort by age."""
    return f"{time.strftime('%Y%m%d-%H%M%S', time.gmtime())}-{secrets.token_hex(3)}"


def record_files(run: Path) -> list[Path]:
    return sorted(run.glob("worker-*.jsonl"))


def list_runs(root: Path) -> list[Path]:
    """Oldest first. A run that the user has renamed is no longer among them."""
    return sorted(path for path in root.glob("*") if _NAME.fullmatch(path.name) and record_files(path))


def make_run_folder(root: Path, name: str) -> Path:
    with contextlib.suppress(FileExistsError):
        root.mkdir(parents=True)
        (root / ".gitignore").write_text("*\n")  # only in a folder that we made, and so all of which is ours
    (root / name).mkdir(exist_ok=True)
    return root / name


def remove_old_runs(root: Path, keep: int) -> None:
    """Spares runs that may be live, and any file that gradwire did not write. Never raises."""
    with contextlib.suppress(OSError):
        for run in list_runs(root)[:-keep]:
            with contextlib.suppress(OSError):
                files = record_files(run)
                if run.is_symlink() or any(time.time() - file.stat().st_mtime < QUIET_S for file in files):
                    continue
                shutil.rmtree(run / TENSORBOARD_FOLDER, ignore_errors=True)
                for file in (run / REPORT_FILE, run / TRACE_FILE, *run.glob("worker-*.draft"), *files):
                    file.unlink(missing_ok=True)
                run.rmdir()
