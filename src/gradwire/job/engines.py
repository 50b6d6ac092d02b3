"""Recognise a process that another engine started: DMLC, torchrun, mpirun, Slurm or SageMaker."""

import os
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gradwire.errors import UsageError
from gradwire.job.hosts import is_loopback
from gradwire.job.roles import Role
from gradwire.job.torchrun import RUN_ID_PREFIX
from gradwire.job.variables import Variables

# Slurm numbers its own steps (batch, extern, interactive) from here up.
FIRST_SPECIAL_SLURM_STEP = 0xFFFFFFF0


@dataclass(frozen=True, kw_only=True)
class Engine:
    """What the processes of a job can use to find one another."""

    name: str
    # The same in all processes of one attempt at one job, and in no other job that runs meanwhile.
    job_id: str = ""
    one_host: bool = False
    # Whether `one_host` rests on nothing but this process's address for worker 0.
    is_guessed: bool = False
    # The engine's own name for this host. It may run several of its "nodes" on one machine.
    node: str = ""
    # Whether an earlier attempt may have left its invitation behind under the same name.
    reuses_names: bool = False
    # Whether the user supplied the secret, so that it need not travel.
    has_secret: bool = False
    # torch's store under torchrun; the scheduler under DMLC.
    address: tuple[str, int] | None = None
    # Whether torchrun's agent serves that store. Otherwise worker 0 does.
    agent_store: bool = False
    has_pmix: bool = False
    # A folder that only this user can read, and that all hosts are expected to share.
    folder: str = ""
    # DMLC alone has a process that only coordinates.
    is_scheduler: bool = False


def detect_engine(variables: Variables, *, has_secret: bool) -> tuple[Engine | None, dict[str, Any]]:
    """The engine, if any, and the fields of `Settings` that it gives.

    Engines nest (torchrun under srun, DMLC under mpirun), so the innermost is tried first.
    """
    for detect in (_dmlc, _torchrun, _open_mpi, _hydra, _slurm, _other_mpi, _sagemaker):
        found = detect(variables)
        if found is not None:
            break
    else:
        found = {"name": "python", "one_host": True, "job_id": str(os.getpid())}, {}
    details, placement = found
    placement.setdefault("servers", variables.count("GRADWIRE_SERVERS", 0))
    placement.setdefault("feeders", variables.count("GRADWIRE_FEEDERS", 0))
    workers, rank = placement.get("workers", 1), placement.get("rank", 0)
    if placement.get("role", Role.WORKER) is Role.WORKER and rank >= workers:
        raise UsageError(f"{details['name']}'s variables give rank {rank} in a job of {workers} workers")
    alone = workers == 1 and not placement["servers"] and not placement["feeders"]
    if alone and details["name"] not in ("dmlc", "sagemaker"):
        return None, {}
    folder = variables.text("GRADWIRE_RENDEZVOUS_DIR", os.path.expanduser("~/.cache/gradwire"))
    return Engine(has_secret=has_secret, folder=folder, **details), placement


_Found = tuple[dict[str, Any], dict[str, Any]] | None


def _dmlc(variables: Variables) -> _Found:
    if "DMLC_ROLE" not in variables:
        return None
    role = variables.choice("DMLC_ROLE", ("worker", "server", "feeder", "scheduler"), "worker")
    host, port = variables.text("DMLC_PS_ROOT_URI"), variables.count("DMLC_PS_ROOT_PORT", minimum=1)
    details = {
        "name": "dmlc",
        "job_id": f"{host}:{port}",
        "one_host": is_loopback(host),
        "address": (host, port),
        "reuses_names": True,
        "is_scheduler": role == "scheduler",
    }
    placement = {
        "role": Role.WORKER if role == "scheduler" else Role(role),
        # As in MXNet, processes without a number get one in order of arrival.
        "rank": variables.count("DMLC_WORKER_ID", -1) if role == "worker" else -1,
        "workers": variables.count("DMLC_NUM_WORKER", minimum=1),
        "servers": variables.count("DMLC_NUM_SERVER", 0),
        "feeders": variables.count("DMLC_NUM_FEEDER", 0),
    }
    if "DMLC_INTERFACE" in variables and "GRADWIRE_INTERFACE" not in variables:
        placement["interface"] = variables.text("DMLC_INTERFACE")
    return details, placement


def _torchrun(variables: Variables) -> _Found:
    if "RANK" not in variables or "WORLD_SIZE" not in variables:
        return None
    if variables.text("TORCHELASTIC_RUN_ID", "").startswith(RUN_ID_PREFIX):
        return None  # a worker of `gradwire run` started this process, and kept it out of the job
    workers = variables.count("WORLD_SIZE", minimum=1)
    if workers == 1:
        return {"name": "torchrun", "one_host": True, "job_id": str(os.getpid())}, {}
    host, port = variables.text("MASTER_ADDR"), variables.count("MASTER_PORT")
    attempt = [variables.text(f"TORCHELASTIC_{name}", "") for name in ("RUN_ID", "RESTART_COUNT")]
    details = {
        "name": "torchrun",
        "job_id": ":".join([host, str(port), *attempt]),
        "one_host": variables.count("LOCAL_WORLD_SIZE", workers if is_loopback(host) else 0) == workers,
        "is_guessed": "LOCAL_WORLD_SIZE" not in variables,
        "node": variables.text("GROUP_RANK", ""),
        "reuses_names": variables.count("TORCHELASTIC_MAX_RESTARTS", 0) > 0,
        "address": (host, port),
        "agent_store": variables.text("TORCHELASTIC_USE_AGENT_STORE", "") == "True",
    }
    return details, {"rank": variables.count("RANK"), "workers": workers}


def _open_mpi(variables: Variables) -> _Found:
    if "OMPI_COMM_WORLD_SIZE" not in variables:
        return None
    workers = variables.count("OMPI_COMM_WORLD_SIZE", minimum=1)
    # Open MPI 4's job number has few bits, so the address of mpirun itself is added.
    parts = ("PMIX_NAMESPACE", "OMPI_MCA_ess_base_jobid", "OMPI_MCA_orte_hnp_uri")
    details = {
        "name": "mpirun",
        "job_id": ":".join(variables.text(name, "") for name in parts),
        "one_host": variables.count("OMPI_COMM_WORLD_LOCAL_SIZE", 0) == workers,
        "has_pmix": "PMIX_NAMESPACE" in variables,
    }
    return details, {"rank": variables.count("OMPI_COMM_WORLD_RANK"), "workers": workers}


def _hydra(variables: Variables) -> _Found:
    """The mpirun of MPICH and its relatives.

    Its PMI channel is left alone: it can be opened only once, and the script may want MPI.
    """
    if "PMI_SIZE" not in variables or "MPI_LOCALNRANKS" not in variables:
        return None
    workers = variables.count("PMI_SIZE", minimum=1)
    job_id = variables.text("I_MPI_HYDRA_UUID", "") or _hydra_address()
    if job_id is None:
        return None
    details = {
        "name": "mpirun",
        "job_id": job_id,
        "one_host": variables.count("MPI_LOCALNRANKS") == workers,
        "reuses_names": True,
    }
    return details, {"rank": variables.count("PMI_RANK"), "workers": workers}


def _hydra_address() -> str | None:
    """Where mpirun listens. No variable names the job, but its proxy on each host was told this."""
    import psutil

    for parent in psutil.Process().parents():
        with suppress(psutil.Error, ValueError):
            arguments = parent.cmdline()
            return arguments[arguments.index("--control-port") + 1]
    return None


def _slurm(variables: Variables) -> _Found:
    # A batch script, or a shell from `srun --pty`, has a task count too, but runs its commands once.
    if "SLURM_STEP_NUM_TASKS" not in variables or "SLURM_PTY_PORT" in variables:
        return None
    step = variables.count("SLURM_STEP_ID")
    if step >= FIRST_SPECIAL_SLURM_STEP:
        return None
    # Not srun's port: in a large step it listens on several.
    parts = ("SLURM_CLUSTER_NAME", "SLURM_JOB_ID", "SLURM_RESTART_COUNT")
    details = {
        "name": "srun",
        "job_id": ":".join([*(variables.text(name, "") for name in parts), str(step)]),
        "one_host": variables.count("SLURM_STEP_NUM_NODES", 0) == 1,
        "node": variables.text("SLURMD_NODENAME", ""),
        "has_pmix": "PMIX_NAMESPACE" in variables,
    }
    workers = variables.count("SLURM_STEP_NUM_TASKS", minimum=1)
    if variables.count("PMI_SIZE", workers) != workers:
        return None  # the step's tasks are an MPI launcher's helpers, and this is one of its ranks
    return details, {"rank": variables.count("SLURM_PROCID"), "workers": workers}


def _other_mpi(variables: Variables) -> _Found:
    """Refuse, because every rank would otherwise train alone and believe itself to be rank 0."""
    if variables.count("PMI_SIZE", 1) > 1:
        raise UsageError(
            "this process was started by an MPI launcher that gradwire does not support: "
            "use Open MPI's or MPICH's mpirun, srun, or `gradwire run --hosts`"
        )
    return None


def _sagemaker(variables: Variables) -> _Found:
    config = Path(variables.text("SAGEMAKER_BASE_DIR", "/opt/ml"), "input/config/resourceconfig.json")
    if "SM_RESOURCE_CONFIG" in variables or ("TRAINING_JOB_NAME" in variables and config.exists()):
        return {"name": "sagemaker"}, {}
    return None
