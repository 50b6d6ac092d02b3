"""`gradwire bench`."""

from typing import Any

import click

from gradwire.cli.run import Amount, run

_PLACEMENT = {
    *("workers", "servers", "feeders", "hosts", "hostfile", "on", "env", "interface", "start_timeout_s"),
    *("python", "ssh_port", "ssh_identity_file", "ssh_options", "cpus_per_worker", "gpus_per_worker"),
}


@click.command(params=[param for param in run.params if param.name in _PLACEMENT])
@click.option("--json", "as_json", is_flag=True, help="Print one JSON object instead of a table.")
@click.option("--seconds", type=Amount(0, 600), default=1.0, help="For each measure. Default: 1.")
@click.pass_context
def bench(context: click.Context, as_json: bool, seconds: float, **placement: Any) -> None:
    """Measure allreduce, KVStore and feed rates on your own hosts.

    It starts a job as `gradwire run` would. With no hosts named, that has two workers.
    """
    if not any(placement[name] for name in ("workers", "hosts", "hostfile", "on")):
        placement["workers"] = 2
    command = ("gradwire.cli.measure", str(seconds), "json" if as_json else "table")
    unset = dict.fromkeys(("group", "channel", "sharded_channel", "hyperparameter"), ())
    context.invoke(run, command=command, module=True, **unset, **placement)
