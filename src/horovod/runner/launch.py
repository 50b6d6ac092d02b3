"""The `horovodrun` command. Starting a job does not import torch."""

import sys
from collections.abc import Sequence

import gradwire
import horovod
from gradwire.errors import Error, UsageError
from gradwire.launch.api import exit_status, run_job
from horovod.runner import flags
from horovod.runner.job import describe_job


def run_commandline(arguments: Sequence[str] | None = None) -> int:
    """Gives the exit status: 2 for a wrong command line, and otherwise the job's."""
    try:
        options = flags.parse(sys.argv[1:] if arguments is None else arguments)
        if options.version:
            print(horovod.__version__)
        elif options.check_build:
            print(_build_report())
        elif not options.command:
            raise UsageError("say what to run, as in: horovodrun -np 2 python train.py")
        else:
            run_job(describe_job(options, options.command), handle_signals=True)
    except Error as error:
        print(f"horovodrun: {error}", file=sys.stderr)
        return exit_status(error)
    return 0


def _build_report() -> str:
    """Scripts search this for lines such as `[X] PyTorch`."""
    from horovod.common.basics import nccl_built

    sections: dict[str, dict[str, int]] = {
        "Frameworks": {"TensorFlow": False, "PyTorch": True, "MXNet": False},
        "Controllers": {"MPI": False, "Gloo": True},
        "Tensor Operations": {"NCCL": nccl_built(), "DDL": False, "CCL": False, "MPI": False, "Gloo": True},
    }
    lines = [f"Horovod v{horovod.__version__}, as provided by gradwire {gradwire.__version__}:"]
    for title, parts in sections.items():
        lines += ["", f"Available {title}:"]
        lines += [f"    [{'X' if present else ' '}] {name}" for name, present in parts.items()]
    return "\n".join(lines)


if __name__ == "__main__":
    sys.exit(run_commandline())
