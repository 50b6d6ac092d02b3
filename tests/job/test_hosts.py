import gzip

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gradwire import UsageError
from gradwire.job import Role
from gradwire.job.hosts import Host, parse_hosts, place, read_hostfile
from gradwire.job.slurm import read_allocation

HOSTFILE = """\
# the café rack
a slots=2   # fast

\tb:3
c
me@d\tworkers = 1\tservers=1 feeders=8
e slots=4 max_slots=8
c
"""


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-32", "cp1252", "mac_roman"])
def test_hostfiles_work_as_people_write_them(tmp_path, encoding, newline):
    (tmp_path / "hosts").write_bytes(HOSTFILE.replace("\n", newline).encode(encoding))
    expected = [Host("a", 2), Host("b", 3), Host("c", 2), Host("me@d", 1, 1, 8), Host("e", 4)]
    assert read_hostfile(tmp_path / "hosts") == expected


@pytest.mark.parametrize(
    "line",
    [
        "b slots=two",
        "b gpus=2",
        "b:2 slots=2",
        "-oProxyCommand=x",
        "b;c",
        "b:",
        "b slots=-1",
        "a,b",
        "b" * 2000,
    ],
)
def test_a_bad_line_is_named(tmp_path, line):
    (tmp_path / "hosts").write_text(f"a\n\n{line}\n")
    with pytest.raises(UsageError, match="hosts, line 3"):
        read_hostfile(tmp_path / "hosts")


@pytest.mark.parametrize(
    ("content", "complaint"),
    [
        (gzip.compress(b"a:2\n", mtime=0), "hosts is not text"),
        (b"a#\x00\x01\x02", "hosts is not text"),
        (b"\xff\xfe\x90\x64\x71\x5c\x3a\x81", "hosts, line 1: no valid host name"),
    ],
    ids=["gzip", "behind a comment sign", "like UTF-16"],
)
def test_binary_data_names_no_host(tmp_path, content, complaint):
    (tmp_path / "hosts").write_bytes(content)
    with pytest.raises(UsageError, match=complaint):
        read_hostfile(tmp_path / "hosts")


def test_a_hostfile_must_exist_name_a_host_and_end(tmp_path):
    (tmp_path / "empty").write_text("# nothing\n")
    for path, complaint in [
        ("missing", "cannot read"),
        ("empty", "names no host"),
        ("/dev/zero", "larger than"),
    ]:
        with pytest.raises(UsageError, match=complaint):
            read_hostfile(tmp_path / path)


def test_ranks_fill_each_host_in_turn():
    slots = place(parse_hosts("a:1, b:workers=3:servers=1, c:2,"), workers=3, feeders=3)
    assert [(s.label, s.host, s.local_rank, s.local_size, s.cross_rank, s.cross_size) for s in slots] == [
        ("worker 0", "a", 0, 1, 0, 2),
        ("worker 1", "b", 0, 2, 1, 2),
        ("worker 2", "b", 1, 2, 0, 1),
        ("server 0", "b", 0, 1, 0, 1),
        ("feeder 0", "a", 0, 2, 0, 2),
        ("feeder 1", "b", 0, 1, 1, 2),
        ("feeder 2", "a", 1, 2, 0, 1),
    ]


@given(st.lists(st.integers(0, 5), min_size=1, max_size=6).filter(any))
def test_local_and_cross_ranks_each_count_from_zero(counts):
    slots = place([Host(f"h{n}", count) for n, count in enumerate(counts)])
    assert [slot.rank for slot in slots] == list(range(sum(counts)))
    for slot in slots:
        assert [s.local_rank for s in slots if s.host == slot.host] == list(range(slot.local_size))
        assert [s.cross_rank for s in slots if s.local_rank == slot.local_rank] == list(
            range(slot.cross_size)
        )
        assert slot.role is Role.WORKER


@pytest.mark.parametrize(
    ("hosts", "workers", "complaint"),
    [("a:2", 3, "slots for 2"), ("a:feeders=2", None, "workers, not 0"), ("a:999999999", None, "to 65536")],
)
def test_an_impossible_placement_is_refused(hosts, workers, complaint):
    with pytest.raises(UsageError, match=complaint):
        place(parse_hosts(hosts), workers)


def test_slurms_counts_are_expanded():
    job = {"SLURM_JOB_ID": "1", "SLURM_JOB_NODELIST": "n[1-4]", "SLURM_JOB_CPUS_PER_NODE": "72(x3),36"}
    tasks = {"SLURM_TASKS_PER_NODE": "2,1(x3)"}
    assert read_allocation(job).components[0].cpus == [72, 72, 72, 36]
    assert read_allocation(job | tasks).components[0].tasks is None  # only Slurm's guess of one per CPU
    assert read_allocation(job | tasks | {"SLURM_NTASKS": "5"}).components[0].tasks == [2, 1, 1, 1]
