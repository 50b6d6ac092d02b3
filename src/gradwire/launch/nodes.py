"""One host's part in a job that every host starts itself. Node 0 launches, and the others run its agents."""

import os

from gradwire.errors import Error, UsageError
from gradwire.job import Settings, Variables
from gradwire.job.settings import read_given_secret
from gradwire.launch.clusters.nodes import Callers, Node, NodeCluster, call_master, node_name
from gradwire.launch.clusters.relay import follow_launcher
from gradwire.launch.errors import JobError
from gradwire.launch.protocol import Message
from gradwire.launch.spec import JobSpec
from gradwire.launch.supervisor import run_job
from gradwire.wire import Endpoint


def run_node(
    spec: JobSpec, rank: int | None, count: int, master_address: str | None, master_port: int
) -> None:
    """Every host calls this, and all return or raise together. Only node 0's spec describes the job."""
    if spec.on is not None or spec.discovery_script is not None:
        raise UsageError("with --nnodes every host starts itself: give no --on, and no discovery script")
    if rank is None or rank >= count or not master_address:
        raise UsageError(
            f"a job of {count} nodes needs --master-addr, and a --node-rank from 0 to {count - 1}"
        )
    if (secret := read_given_secret(Variables(os.environ))) is None:
        raise UsageError(
            "a job of several nodes needs the same GRADWIRE_SECRET or GRADWIRE_SECRET_FILE on each: "
            "make one with `openssl rand -hex 32`"
        )
    node = Node(
        rank=rank,
        count=count,
        master=Endpoint(master_address, master_port),
        secret=secret,
        workers=spec.workers_per_host or 1,
        start_timeout_s=spec.start_timeout_s or Settings.options_from_environment().start_timeout_s,
    )
    if rank == 0:
        _lead(spec, node)
        return
    with call_master(node) as connection:
        outcome = follow_launcher(connection, node_name(rank), node_name(0))
    if outcome["message"] is not None:
        raise JobError(outcome["message"], outcome["status"])


def _lead(spec: JobSpec, node: Node) -> None:
    callers = Callers(node)
    outcome: Message = {"message": f"the launcher on {node_name(0)} failed", "status": 1}
    try:
        run_job(spec, cluster=NodeCluster(spec, node, callers), handle_signals=True)
        outcome = {"message": None}
    except Error as error:
        outcome = {"message": str(error), "status": getattr(error, "exit_status", 1)}
        raise
    finally:
        callers.close(outcome)
