import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire import UsageError
from gradwire.job import Role, Settings
from gradwire.job.settings import clean_secret

TORCHRUN = {"RANK": "1", "WORLD_SIZE": "4", "MASTER_ADDR": "node0", "MASTER_PORT": "29500"}
SRUN = {"SLURM_JOB_ID": "7", "SLURM_STEP_ID": "0", "SLURM_PROCID": "2", "SLURM_STEP_NUM_TASKS": "3"}
DMLC = {
    "DMLC_ROLE": "server",
    "DMLC_PS_ROOT_URI": "127.0.0.1",
    "DMLC_PS_ROOT_PORT": "9000",
    "DMLC_NUM_WORKER": "2",
}


def test_a_lone_process_is_a_job_of_one_worker_with_a_fresh_secret():
    settings = Settings.from_environment({})
    assert (settings.label, settings.workers, settings.coordinator, settings.engine) == (
        "worker 0",
        1,
        None,
        None,
    )
    assert settings.secret != Settings.from_environment({}).secret
    assert repr(settings.secret) not in repr(settings)


@given(
    st.builds(
        Settings,
        role=st.sampled_from(Role),
        rank=st.integers(-1, 999),
        workers=st.integers(1, 1000),
        generation=st.integers(0, 9),
        coordinator=st.just(["127.0.0.1", 1234, "name"]),
        secret=st.binary(min_size=1),
        force_tcp=st.booleans(),
        transport=st.sampled_from(["auto", "shm", "gloo", "nccl"]),
        stall_timeout_s=st.none() | st.floats(0.001, 1e6),
        interface=st.sampled_from([None, "eth0"]),
    )
)
def test_settings_survive_the_environment(settings):
    assert Settings.from_environment({**TORCHRUN, **settings.to_environment()}) == settings


@pytest.mark.parametrize(
    ("variables", "complaint"),
    [
        ({"GRADWIRE_TRANSPORT": "mpi"}, "GRADWIRE_TRANSPORT='mpi'.*auto, shm, gloo, nccl"),
        ({"GRADWIRE_START_TIMEOUT_S": "nan"}, "GRADWIRE_START_TIMEOUT_S='nan'"),
        ({"GRADWIRE_FORCE_TCP": "perhaps"}, "GRADWIRE_FORCE_TCP='perhaps'"),
        ({"GRADWIRE_SERVERS": "-1"}, "GRADWIRE_SERVERS='-1'"),
        ({"GRADWIRE_SECRET": "short"}, "shorter than 16"),
        ({"GRADWIRE_SECRET_FILE": "/no/such/file"}, "cannot read"),
        ({**TORCHRUN, "RANK": "4"}, "rank 4 in a job of 4"),
        ({**TORCHRUN, "MASTER_ADDR": ""}, "MASTER_ADDR is not set"),
        ({**DMLC, "DMLC_ROLE": "boss"}, "DMLC_ROLE='boss'"),
        ({"PMI_SIZE": "2", "PMI_RANK": "1"}, "does not support"),
        (SRUN | {"PMI_SIZE": "8", "PMI_RANK": "1"}, "does not support"),
    ],
)
def test_a_bad_variable_is_named(variables, complaint):
    with pytest.raises(UsageError, match=complaint):
        Settings.from_environment(variables)


@pytest.mark.parametrize(
    ("variables", "engine", "rank", "workers"),
    [
        (SRUN, "srun", 2, 3),
        (SRUN | {"PMI_SIZE": "3", "PMI_RANK": "2"}, "srun", 2, 3),  # --mpi=pmi2
        (SRUN | TORCHRUN, "torchrun", 1, 4),
        (SRUN | DMLC, "dmlc", -1, 2),
        (SRUN | {"OMPI_COMM_WORLD_SIZE": "8", "OMPI_COMM_WORLD_RANK": "5"}, "mpirun", 5, 8),
        (SRUN | {"RANK": "0", "WORLD_SIZE": "1"}, None, 0, 1),
        ({"SLURM_JOB_ID": "7", "SLURM_PROCID": "0", "SLURM_NTASKS": "4"}, None, 0, 1),  # a batch script
        (SRUN | {"SLURM_STEP_ID": "4294967290"}, None, 0, 1),  # salloc's shell
        (SRUN | {"SLURM_PTY_PORT": "1"}, None, 0, 1),
    ],
)
def test_the_innermost_engine_gives_the_rank(variables, engine, rank, workers):
    settings = Settings.from_environment(variables)
    assert (settings.engine and settings.engine.name, settings.rank, settings.workers) == (
        engine,
        rank,
        workers,
    )


@pytest.mark.parametrize(
    ("master", "one_host"), [("127.0.0.2", True), ("LocalHost", True), ("::1", True), ("127.rack-a", False)]
)
def test_only_a_loopback_master_means_one_host(master, one_host):
    assert Settings.from_environment(TORCHRUN | {"MASTER_ADDR": master}).engine.one_host is one_host


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32"])
def test_a_secret_file_gives_the_same_secret_however_it_was_saved(tmp_path, encoding):
    (tmp_path / "secret").write_bytes("0123456789abcdef\r\n".encode(encoding))
    settings = Settings.from_environment({**SRUN, "GRADWIRE_SECRET_FILE": str(tmp_path / "secret")})
    assert (settings.secret, settings.engine.has_secret) == (b"0123456789abcdef", True)


@given(st.binary(min_size=14) | st.text(min_size=14).map(str.encode))
def test_a_secret_without_a_byte_order_mark_keeps_its_bytes(middle):
    assert clean_secret(b"a" + middle + b"z\n", "a file") == b"a" + middle + b"z"


def test_a_secret_that_only_starts_like_text_is_not_decoded():
    key = bytes(range(0x80, 0x9E))
    assert clean_secret(b"\xff\xfe" + b"AB" * 15, "a file") == b"\xff\xfe" + b"AB" * 15
    assert clean_secret(b"\xef\xbb\xbf" + key, "a file") == key


def test_tasks_that_call_srun_on_different_ports_are_one_job():
    engines = [Settings.from_environment(SRUN | {"SLURM_SRUN_COMM_PORT": port}).engine for port in "12"]
    assert engines[0].job_id == engines[1].job_id
