"""Picks the cluster that a spec asks for."""

from gradwire.errors import UsageError
from gradwire.job import Host, place
from gradwire.job.slurm import read_allocation
from gradwire.launch.clusters.base import Cluster
from gradwire.launch.clusters.slurm import SlurmCluster
from gradwire.launch.clusters.ssh import DiscoveredCluster, SshCluster
from gradwire.launch.spec import JobSpec

ENGINES = ("local", "ssh", "slurm", "ray")


def choose_cluster(spec: JobSpec) -> Cluster:
    if spec.on is not None and spec.on not in ENGINES:
        raise UsageError(f"a job runs on one of {', '.join(ENGINES)}, not on {spec.on!r}")
    if spec.hosts is not None and spec.on in ("local", "ray"):
        raise UsageError(f"a job on {spec.on} takes no list of hosts")
    if spec.discovery_script is not None:
        if spec.hosts is not None or spec.on not in (None, "ssh"):
            raise UsageError(
                "a discovery script lists hosts for ssh: give no other hosts, and no other engine"
            )
        return DiscoveredCluster(spec)
    if spec.on == "ray":
        if spec.workers_per_host is not None:
            raise UsageError("Ray chooses the hosts, so give the total with -n, and no --nproc-per-node")
        from gradwire.launch.clusters.ray import RayCluster

        return RayCluster(spec)
    allocation = read_allocation() if spec.on in (None, "slurm") else None
    if spec.on == "slurm" and allocation is None:
        raise UsageError("this is not a Slurm allocation: run the command from sbatch or salloc")
    if allocation is not None and (spec.on == "slurm" or allocation.should_spread(spec.hosts)):
        return SlurmCluster(spec, allocation)
    if spec.hosts is not None:
        hosts = spec.fill(spec.hosts)
        slots = sum(host.workers for host in hosts)
        workers = max(min(slots, spec.max_workers or slots), spec.min_workers or 0)
        return SshCluster(spec, hosts, workers if spec.workers is None else spec.workers)
    if spec.on == "ssh":
        raise UsageError("a job over ssh needs --hosts or --hostfile")
    default = spec.workers_per_host or spec.max_workers or spec.min_workers or 1
    workers = default if spec.workers is None else spec.workers
    if (spec.max_workers or workers) > workers:
        raise UsageError("growing to --max-workers needs more slots: from --discovery-script, --hosts or Ray")
    return Cluster(place(spec.fill([Host("localhost", workers)]), workers, spec.servers, spec.feeders))
