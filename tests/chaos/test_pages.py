"""The programs on the pages about the KVStore and failures run as printed."""

import contextlib
import io
import re

import pytest

from tests.support.jobs import run_command, write_script
from tests.support.pool import shared_pool
from tests.support.requirements import ROOT


def programs(page):
    """Each program with its command and its output."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r"```python\n([^`]*)```\n\n```console\n\$ (.*)\n([^`]*)```", text)


@pytest.mark.parametrize(
    ("page", "number"),
    [("kvstore.md", 0), ("kvstore.md", 1), ("tables.md", 0), ("tables.md", 1), ("mxnet.md", 0)],
)
def test_a_program_of_the_kvstore(page, number):
    program, command, output = programs(page)[number]
    workers, servers = re.fullmatch(r"gradwire run -n (\d) --servers (\d) \w+\.py", command).groups()

    def printed():
        with contextlib.redirect_stdout(io.StringIO()) as stream:
            exec(program, {})
        return stream.getvalue().splitlines()

    by_rank = shared_pool(int(workers), int(servers)).run(printed)
    assert [f"[{rank}] {line}" for rank, lines in enumerate(by_rank) for line in lines] == output.splitlines()


@pytest.mark.slow
def test_the_program_that_kills_its_own_worker(tmp_path):
    [(program, command, output)] = programs("failures.md")
    write_script(tmp_path, program, command.split()[-1])
    assert run_command(command.split(), cwd=tmp_path).succeeded().stdout == output
