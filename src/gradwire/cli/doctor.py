"""`gradwire doctor`: what is installed, what this machine can do, and whether a job really runs."""

import os
import platform
import shutil
import sys
from collections.abc import Iterator
from importlib import metadata
from importlib.util import find_spec
from pathlib import Path
from typing import Any, NamedTuple

import click

from gradwire._version import __version__
from gradwire.errors import Error
from gradwire.launch.function import run

_REQUIRED = ("torch", "numpy", "numba", "grpcio", "protobuf", "safetensors")
_OPTIONAL = ("boto3", "ray", "onnx", "onnxruntime")
_SELF_TEST_TIMEOUT_S = "120"


class Finding(NamedTuple):
    topic: str
    text: str
    is_problem: bool = False


@click.command()
def doctor() -> None:
    """Check this installation, and run a job of two workers. Exits with 1 if something is wrong."""
    problems = 0
    for check in (_versions, _torch_features, _horovod, _self_test):
        for finding in check():
            problems += finding.is_problem
            verdict = click.style("FAIL", fg="red") if finding.is_problem else click.style("ok  ", fg="green")
            click.echo(f"{verdict}  {finding.topic:<14} {finding.text}")
    if problems:
        sys.exit(1)


def _version(package: str) -> str | None:
    try:
        return metadata.version(package)
    except metadata.PackageNotFoundError:
        return None


def _versions() -> Iterator[Finding]:
    yield Finding("gradwire", __version__)
    yield Finding("Python", f"{platform.python_version()} on {platform.system()} {platform.machine()}")
    for package in _REQUIRED:
        version = _version(package)
        yield Finding(package, version or "is missing: reinstall gradwire", version is None)
    yield Finding("optional", ", ".join(f"{name} {_version(name) or 'absent'}" for name in _OPTIONAL))


def _torch_features() -> Iterator[Finding]:
    try:
        import torch

        from gradwire.collectives.transports.channel import create_segment
    except Exception as error:
        yield Finding("torch", f"cannot be imported: {error!r}", True)
        return
    try:
        create_segment(2).close()
        yield Finding("shared memory", "available, for workers on one host")
    except OSError as error:
        yield Finding("shared memory", f"not available ({error}), so the slower Gloo takes its place")
    has_gloo = torch.distributed.is_available() and torch.distributed.is_gloo_available()
    yield Finding(
        "Gloo", "available, between hosts" if has_gloo else "is missing from this torch", not has_gloo
    )
    has_nccl = has_gloo and torch.distributed.is_nccl_available()
    yield Finding("NCCL", ".".join(map(str, torch.cuda.nccl.version())) if has_nccl else "not in this torch")
    if not torch.cuda.is_available():
        yield Finding("GPUs", "none" if torch.version.cuda else "none: this torch is built without CUDA")
        return
    for index in range(torch.cuda.device_count()):
        gpu = torch.cuda.get_device_properties(index)
        yield Finding(f"GPU {index}", f"{gpu.name}, {gpu.total_memory / 2**30:.0f} GiB")
    yield Finding("GPU code", "is little tested: run `make gpu-check` in a clone of gradwire")


def _horovod() -> Iterator[Finding]:
    """Reads the package without importing it: a real Horovod may crash beside this torch."""
    spec = find_spec("horovod")
    origin = Path(spec.origin) if spec is not None and spec.origin else None
    is_ours = origin is not None and b"__gradwire__" in origin.read_bytes()
    remedy = "pip uninstall horovod, then pip install --force-reinstall --no-deps gradwire's wheel or folder"
    if origin is None:
        yield Finding("horovod", f"gradwire's package is missing, as after removing Horovod: {remedy}", True)
    elif version := _version("horovod"):
        state = "shares its files with" if is_ours else "is installed over"
        yield Finding("horovod", f"Horovod {version} {state} gradwire's package: {remedy}", True)
    elif not is_ours:
        yield Finding("horovod", f"{origin.parent} hides gradwire's package: take it off the path", True)
    else:
        yield Finding(
            "horovod", f"gradwire's own; horovodrun is {shutil.which('horovodrun') or 'not on PATH'}"
        )


def _self_test() -> Iterator[Finding]:
    deadline = {"GRADWIRE_STALL_TIMEOUT_S": os.environ.get("GRADWIRE_STALL_TIMEOUT_S", _SELF_TEST_TIMEOUT_S)}
    try:
        reports = run(_exercise, workers=2, on="local", env=deadline)
    except Error as error:
        yield Finding("self-test", str(error), True)
        return
    wrong = sorted({call for report in reports for call, is_right in report["calls"].items() if not is_right})
    if wrong:
        yield Finding("self-test", f"wrong results from {', '.join(wrong)}", True)
    else:
        report = reports[0]
        yield Finding("self-test", f"2 workers agree on {report['device']}: {', '.join(report['calls'])}")


def _exercise() -> dict[str, Any]:
    """Runs in each worker. The tensor is large enough to take several steps of any transport."""
    import torch

    from gradwire.collectives import api, world

    rank, device = world.rank(), world.device()
    ramp = torch.arange(1 << 19, dtype=torch.float32, device=device)
    calls = {
        "allreduce": torch.equal(api.allreduce(ramp + rank, "sum"), 2 * ramp + 1),
        "broadcast": torch.equal(api.broadcast(ramp + rank, root=1), ramp + 1),
        "allgather": api.allgather(ramp[: rank + 1]).tolist() == [0, 0, 1],
    }
    return {"calls": calls, "device": device.type}
