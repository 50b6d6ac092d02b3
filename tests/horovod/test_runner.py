import json
import re
import sys

import pytest

import horovod
from gradwire.errors import UsageError
from horovod.runner import flags
from horovod.runner.job import describe_job
from horovod.runner.launch import run_commandline
from tests.support.jobs import run_command
from tests.support.requirements import ROOT

SHOW = [sys.executable, "-c", "import json, os; print(json.dumps(dict(os.environ)))"]
IDLE = (
    "--disable-cache --mpi --mpi-args=-x --binding-args=none --max-np 4 --slots-per-host 2 "
    "--elastic-timeout 5 --reset-limit 0 --blacklist-cooldown-range 10 100"
)
VARIABLES = {
    "--fusion-threshold-mb 32": ("FUSION_THRESHOLD", str(32 << 20)),
    "--cycle-time-ms 3.5": ("CYCLE_TIME", "3.5"),
    "--cache-capacity 0": ("CACHE_CAPACITY", "0"),
    "--hierarchical-allreduce": ("HIERARCHICAL_ALLREDUCE", "1"),
    "--no-hierarchical-allgather": ("HIERARCHICAL_ALLGATHER", "0"),
    "--torus-allreduce": ("TORUS_ALLREDUCE", "1"),
    "--autotune": ("AUTOTUNE", "1"),
    "--autotune-log-file a.csv": ("AUTOTUNE_LOG", "a.csv"),
    "--autotune-warmup-samples 1": ("AUTOTUNE_WARMUP_SAMPLES", "1"),
    "--autotune-steps-per-sample 5": ("AUTOTUNE_STEPS_PER_SAMPLE", "5"),
    "--autotune-bayes-opt-max-samples 9": ("AUTOTUNE_BAYES_OPT_MAX_SAMPLES", "9"),
    "--autotune-gaussian-process-noise 0.2": ("AUTOTUNE_GAUSSIAN_PROCESS_NOISE", "0.2"),
    "--timeline-filename t.json": ("TIMELINE", "t.json"),
    "--timeline-mark-cycles": ("TIMELINE_MARK_CYCLES", "1"),
    "--no-stall-check": ("STALL_CHECK_DISABLE", "1"),
    "--stall-check-warning-time-seconds 120": ("STALL_CHECK_TIME_SECONDS", "120"),
    "--stall-check-shutdown-time-seconds 240": ("STALL_SHUTDOWN_TIME_SECONDS", "240"),
    "--mpi-threads-disable": ("MPI_THREADS_DISABLE", "1"),
    "--num-nccl-streams 2": ("NUM_NCCL_STREAMS", "2"),
    "--thread-affinity 1,3": ("THREAD_AFFINITY", "1,3"),
    "--gloo-timeout-seconds 60": ("GLOO_TIMEOUT_SECONDS", "60"),
    "--log-level TRACE": ("LOG_LEVEL", "TRACE"),
    "--log-without-timestamp": ("LOG_HIDE_TIME", "1"),
}
EXPECTED = {f"HOROVOD_{name}": value for name, value in VARIABLES.values()}
CONFIG = ROOT / "tests/horovod/config.yaml"


def horovodrun(*arguments, **options):
    return run_command(["horovodrun", *arguments], **options)


def environments(outcome):
    found = re.findall(r"^\[(\d+)\]<stdout>:(.*)$", outcome.succeeded().stdout, re.MULTILINE)
    return [json.loads(text) for _, text in sorted(found)]


def spec_of(*arguments):
    return describe_job(flags.parse(list(map(str, arguments))), ["true"])


def test_every_flag_is_accepted_with_one_note():
    line = f"-np 1 --start-timeout 200 -p 22 -i key --network-interface lo --tcp {IDLE} {' '.join(VARIABLES)}"
    outcome = horovodrun(*line.split(), *SHOW)
    (seen,) = environments(outcome)
    assert seen.items() >= {**EXPECTED, "NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo"}.items()
    (note,) = outcome.stderr.splitlines()
    assert all(flag in note for flag in ["--mpi,", "--reset-limit", "--cache-capacity"])
    assert "--timeline" not in note and "--stall" not in note


def test_ranks_fill_hosts_in_turn_and_only_np_are_started(tmp_path):
    hostfile = tmp_path / "hosts"
    hostfile.write_bytes(b"\xef\xbb\xbf# ours\r\n\r\nlocalhost\tslots=2  # two\r\n127.0.0.1:5\r\n")
    outcome = horovodrun("-np", 3, "--gloo", "-hostfile", hostfile, *SHOW)
    seen = environments(outcome)
    names = ["RANK", "SIZE", "LOCAL_RANK", "LOCAL_SIZE", "CROSS_RANK", "CROSS_SIZE", "HOSTNAME"]
    assert [" ".join(env[f"HOROVOD_{name}"] for name in names) for env in seen] == [
        "0 3 0 2 0 2 localhost",
        "1 3 1 2 0 1 localhost",
        "2 3 0 1 1 2 127.0.0.1",
    ]
    first = seen[0]
    assert first["HOROVOD_CONTROLLER"] == first["HOROVOD_CPU_OPERATIONS"] == "gloo"
    assert (first["HOROVOD_GLOO_RENDEZVOUS_ADDR"], first["HOROVOD_GLOO_IFACE"]) == ("127.0.0.1", "lo")
    assert int(first["HOROVOD_GLOO_RENDEZVOUS_PORT"]) > 0 and first["PYTHONUNBUFFERED"]
    assert "RANK" not in first and "MASTER_ADDR" not in first and not outcome.stderr


def test_output_files_timestamps_and_a_failure(tmp_path):
    script = 'echo "$1"; echo oops >&2; exit 7'
    outcome = horovodrun(
        "-np", 1, "-prefix-timestamp", "--output-filename", tmp_path, "sh", "-c", script, "-", "-np $x"
    )
    assert outcome.status == 7
    assert re.fullmatch(r"\w{3} \w{3} [ \d]\d [\d:]{8} \d{4}\[0\]<stdout>:-np \$x\n", outcome.stdout)
    assert "[0]<stderr>:oops" in outcome.stderr and "worker 0" in outcome.stderr
    assert (tmp_path / "rank.0/stdout").read_text() == "-np $x\n"
    spec = spec_of("-np", 11, "--output-filename", "out")
    assert str(spec.output_file(type("Slot", (), {"rank": 3}), "stderr")) == "out/rank.03/stderr"


def test_the_config_file_sets_every_variable_and_flags_win():
    assert flags.worker_variables(flags.parse(["--config-file", str(CONFIG)])) == EXPECTED
    line = ["--fusion-threshold-mb", "0", "--stall-check", "--log-with-timestamp", "--gloo"]
    options = flags.parse([*line, "--config-file", str(CONFIG)])
    changed = {
        "HOROVOD_FUSION_THRESHOLD": "0",
        "HOROVOD_STALL_CHECK_DISABLE": "0",
        "HOROVOD_LOG_HIDE_TIME": "0",
    }
    assert flags.worker_variables(options) == EXPECTED | changed and not options.mpi


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("params:\n  fusion_threshold_mb: lots", "params.fusion_threshold_mb: 'lots' is not a number"),
        ("timeline:\n  filename: [a]", "single value"),
        ("controller: ring", "'ring' is not one of"),
        ("params:\n\tx: 1", "line 2"),
        ("- a", "must hold sections"),
    ],
)
def test_a_bad_config_file_is_explained(tmp_path, text, message):
    (tmp_path / "config.yaml").write_text(text)
    with pytest.raises(UsageError, match=message):
        flags.parse(["--config-file", str(tmp_path / "config.yaml")])


def test_an_unknown_config_key_is_noted(tmp_path, capsys):
    (tmp_path / "config.yaml").write_text("timeline:\n  file: t.json\nlogging:\n")
    spec_of("-np", 1, "--config-file", tmp_path / "config.yaml")
    assert "timeline.file in" in capsys.readouterr().err


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("true", "how many workers"),
        ("-np 2", "what to run"),
        ("-np 3 -H localhost:2 true", "slots for 2"),
        ("-np 2 --min-np 2 --max-np 1 true", "--max-np 1 is less"),
        ("-np 2 --min-np 1 --blacklist-cooldown-range 9 3 true", "in order"),
        ("-np 1 --hostfile {} true", "line 3"),
    ],
)
def test_a_wrong_command_line_is_explained(tmp_path, capsys, line, message):
    (tmp_path / "hosts").write_text("localhost\n\nlocalhost slots=many\n")
    assert run_commandline(line.format(tmp_path / "hosts").split()) == 2
    assert message in capsys.readouterr().err


def test_the_elastic_flags(monkeypatch, capsys):
    def sizes(line):
        spec = spec_of(*line.split())
        return spec.min_workers, spec.workers, spec.max_workers

    assert sizes("-np 2 --host-discovery-script ./hosts") == (2, 2, None)
    assert sizes("-np 4 --min-np 2 --max-np 8 --host-discovery-script ./hosts") == (2, 4, 8)
    assert sizes("-np 2 --min-np 1 -H localhost:2,127.0.0.1:2") == (1, 4, 4)
    assert sizes("-np 2 --min-np 1 --max-np 3 -H localhost:2,127.0.0.1:2") == (1, 3, 3)
    monkeypatch.setenv("HOROVOD_ELASTIC_TIMEOUT", "45")
    line = "-np 1 --host-discovery-script ./hosts --slots-per-host 3 --reset-limit 0"
    spec = spec_of(*line.split(), "--blacklist-cooldown-range", 5, 50)
    assert (spec.discovery_script, spec.slots_per_host, spec.elastic_timeout_s) == ("./hosts", 3, 45)
    assert (spec.max_recoveries, spec.cooldown_range_s) == (0, (5, 50)) and not capsys.readouterr().err
    with pytest.raises(RuntimeError, match="status 3"):
        horovod.run(print, host_discovery_script="exit 3")


def test_hosts_from_lsf(monkeypatch):
    monkeypatch.setenv("LSB_JOBID", "7")
    monkeypatch.setenv("LSB_MCPU_HOSTS", "localhost 2 127.0.0.1 1 ")
    monkeypatch.setenv("HOROVOD_START_TIMEOUT", "45")
    spec = spec_of("-np", 3)
    assert [(host.name, host.workers) for host in spec.hosts] == [("localhost", 2), ("127.0.0.1", 1)]
    assert spec.start_timeout_s == 45


def test_version_build_report_and_help(capsys):
    assert run_commandline(["-v"]) == 0 and capsys.readouterr().out == "0.28.1\n"
    assert run_commandline(["-cb"]) == 0
    assert {"[X] PyTorch", "[X] Gloo", "[ ] MPI"} <= set(map(str.strip, capsys.readouterr().out.splitlines()))
    assert "--hostfile" in flags.build_parser().format_help()


def test_launching_does_not_import_torch():
    code = "from horovod.runner.launch import *; run_commandline(['-np', '1', 'true']); print([*sys.modules])"
    assert "'torch'" not in run_command([sys.executable, "-c", code]).succeeded().stdout


def test_run_gives_results_in_rank_order():
    def place(offset, *, factor):
        import horovod.torch as hvd
        from horovod.torch.mpi_ops import is_homogeneous

        hvd.init()
        return offset + factor * hvd.rank(), hvd.local_size(), hvd.cross_rank(), is_homogeneous()

    with pytest.warns(DeprecationWarning, match="num_proc"):
        results = horovod.run(place, (1,), {"factor": 10}, np=3, hosts="localhost:2,127.0.0.1:1")
    assert results == [(1, 2, 0, False), (11, 2, 0, False), (21, 1, 1, False)]


def test_run_raises():
    for options in [{"hosts": "localhost:1", "hostfile": "x"}, {"use_gloo": True, "use_mpi": True}]:
        with pytest.raises(ValueError):
            horovod.run(print, **options)
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        horovod.run(lambda: 1 / 0, executable=sys.executable)


@pytest.mark.slow
def test_the_example_learns_with_no_compiler_on_the_path():
    source = (ROOT / "examples/horovod_regression.py").read_text()
    assert "gradwire" not in source
    folder = sys.executable.rpartition("/")[0]
    command = ["env", f"PATH={folder}", "horovodrun", "-np", 2, "python", "examples/horovod_regression.py"]
    last_line = run_command(command, cwd=ROOT).succeeded().stdout.splitlines()[-1]
    metrics = json.loads(last_line.removeprefix("[0]<stdout>:"))
    assert metrics["workers"] == 2 and 0.9 < metrics["test_loss"] < 2


@pytest.mark.slow
def test_the_manuals_program_runs_as_printed(tmp_path):
    page = (ROOT / "docs/horovod.md").read_text()
    program, session = re.findall(r"```\w+\n(.*?)```", page, re.DOTALL)[:2]
    command, *output = session.splitlines()
    (tmp_path / "train.py").write_text(program)
    outcome = run_command(command.removeprefix("$ ").split(), cwd=tmp_path).succeeded()
    assert sorted(outcome.stdout.splitlines()) == output
