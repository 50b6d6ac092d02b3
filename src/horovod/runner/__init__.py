"""`horovod.run`, and the `horovodrun` command in `launch`."""

import sys
import warnings
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any, TypeVar

from gradwire.errors import UsageError
from gradwire.launch.api import run_function
from horovod.runner import flags
from horovod.runner.job import describe_job

Result = TypeVar("Result")


def run(
    func: Callable[..., Result],
    args: Sequence[Any] = (),
    kwargs: Mapping[str, Any] | None = None,
    num_proc: int = 1,
    min_num_proc: int | None = None,
    max_num_proc: int | None = None,
    slots: int | None = None,
    reset_limit: int | None = None,
    cooldown_range: Sequence[int] | None = None,
    hosts: str | None = None,
    hostfile: str | None = None,
    host_discovery_script: str | None = None,
    start_timeout: float | None = None,
    ssh_port: int | None = None,
    ssh_identity_file: str | None = None,
    disable_cache: bool | None = None,
    output_filename: str | None = None,
    verbose: int | None = None,
    use_gloo: bool | None = None,
    use_mpi: bool | None = None,
    mpi_args: str | None = None,
    network_interface: str | None = None,
    network_interfaces: Sequence[str] | str | None = None,
    executable: str | None = None,
    np: int | None = None,
    min_np: int | None = None,
    max_np: int | None = None,
) -> list[Result]:
    """Calls `func(*args, **kwargs)` in each worker of a new job, and returns the results in rank order.

    The function travels by cloudpickle, and calls `hvd.init()` itself. A failed job raises a RuntimeError.
    The options are `horovodrun`'s. An elastic job gives the results of its first `min_num_proc` workers.
    """
    if sum(source is not None for source in (hosts, hostfile, host_discovery_script)) > 1:
        raise UsageError("give only one of hosts, hostfile and host_discovery_script")
    if use_gloo and use_mpi:
        raise UsageError("give use_gloo or use_mpi, not both")
    interfaces = _renamed("network_interface", network_interface, "network_interfaces", network_interfaces)
    options = flags.parse([])
    vars(options).update(
        num_proc=_renamed("np", np, "num_proc", num_proc),
        min_num_proc=_renamed("min_np", min_np, "min_num_proc", min_num_proc),
        max_num_proc=_renamed("max_np", max_np, "max_num_proc", max_num_proc),
        slots_per_host=slots,
        reset_limit=reset_limit,
        blacklist_cooldown_range=cooldown_range,
        hosts=hosts,
        hostfile=hostfile,
        host_discovery_script=host_discovery_script,
        start_timeout=start_timeout,
        ssh_port=ssh_port,
        ssh_identity_file=ssh_identity_file,
        disable_cache=disable_cache,
        output_filename=output_filename,
        verbose=verbose,
        mpi=use_mpi,
        mpi_args=mpi_args,
        interfaces=[interfaces] if isinstance(interfaces, str) else interfaces,
    )
    spec = replace(describe_job(options, [executable or sys.executable]), share_stdin=False)
    return run_function(spec, func, args, kwargs)[: spec.min_workers]


def _renamed(old_name: str, old: Any, name: str, value: Any) -> Any:
    if old is None:
        return value
    warnings.warn(f"`{old_name}` is deprecated: use `{name}`", DeprecationWarning, stacklevel=3)
    return old
