"""Starting and stopping, this process's place in the job, and what this installation can do."""

from collections.abc import Sequence
from typing import Any

import torch

from gradwire.collectives import world
from gradwire.errors import UsageError
from horovod.common import generations, session
from horovod.common.options import Options
from horovod.common.process_sets import ProcessSet, global_process_set, register


def init(comm: Any = None, process_sets: Sequence[ProcessSet] | str | None = None) -> None:
    """Waits for the other ranks. May be repeated, and may follow `shutdown`.

    `comm`, a list of ranks or an mpi4py communicator, narrows the world to those ranks, in ascending order.
    """
    dynamic = isinstance(process_sets, str) and process_sets.lower() == "dynamic"
    declared: list[Any] = [] if dynamic else list(process_sets or [])
    if not all(isinstance(each, ProcessSet) for each in declared):
        raise UsageError(
            f'process_sets takes a list of hvd.ProcessSet, or "dynamic", not {process_sets!r:.100}'
        )
    declared = [each for each in declared if each is not global_process_set]
    options = Options.from_environment()
    current = session.process.session
    if current is None:
        current = generations.open_session(options, comm)
        if declared or not current.is_late:
            register(current, declared)
    elif any(each.process_set_id is None for each in declared):
        register(current, declared, may_exist=True)
    current.dynamic_process_sets |= dynamic or options.dynamic_process_sets


def shutdown() -> None:
    """Happens by itself at exit."""
    world.shutdown()


def is_initialized() -> bool:
    return session.is_open()


def rank() -> int:
    return session.current().slot.rank


def size() -> int:
    return session.current().size


def local_rank() -> int:
    return session.current().slot.local_rank


def local_size() -> int:
    return session.current().slot.local_size


def cross_rank() -> int:
    """This process's position among those that have its local rank."""
    return session.current().slot.cross_rank


def cross_size() -> int:
    return session.current().slot.cross_size


def is_homogeneous() -> bool:
    """Whether all hosts run the same number of ranks."""
    return session.current().is_homogeneous


def start_timeline(file_path: str, mark_cycles: bool = False) -> None:
    """Rank 0 replaces the file, and records its collectives there until `stop_timeline` or `shutdown`."""
    session.current().start_timeline(file_path, mark_cycles)


def stop_timeline() -> None:
    session.current().stop_timeline()


# To a script, gradwire is a Horovod that was built with Gloo, and with NCCL where torch has it.


def gloo_built() -> bool:
    return True


def gloo_enabled() -> bool:
    return is_initialized()


def mpi_built() -> bool:
    return False


def mpi_enabled() -> bool:
    return False


def mpi_threads_supported() -> bool:
    raise UsageError("MPI is not in use, even under mpirun: ask hvd.mpi_enabled() first")


def ddl_built() -> bool:
    return False


def ccl_built() -> bool:
    return False


def cuda_built() -> bool:
    return torch.version.cuda is not None


def rocm_built() -> bool:
    return torch.version.hip is not None


def nccl_built() -> int:
    """NCCL's version code, or 0."""
    if not torch.distributed.is_nccl_available():
        return 0
    major, minor, patch = map(int, torch.cuda.nccl.version()[:3])
    return major * (10000 if (major, minor) >= (2, 9) else 1000) + minor * 100 + patch
