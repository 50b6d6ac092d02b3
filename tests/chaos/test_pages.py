"""The programs on the KVStore's pages run as printed."""

import contextlib
import io
import re

import pytest

from tests.support.pool import shared_pool
from tests.support.requirements import ROOT


def programs(page):
    """Each program with its command and its output."""
    text = (ROOT / "docs" / page).read_text()
    return re.findall(r"```python\n([^`]*)```\n\n```console\n\$ (.*)\n([^`]*)```", text)


@pytest.mark.parametrize(
    ("page", "number"), [("kvstore.md", 0), ("kvstore.md", 1), ("kvstore.md", 2), ("mxnet.md", 0)]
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
