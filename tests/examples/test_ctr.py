"""The click-through example and its reader, on synthetic rows."""

import gzip
import json
import sys

import numpy as np
import pytest

from examples.readers import criteo, table
from examples.readers.files import DataError
from tests.support.jobs import gradwire_run, run_command, write_script
from tests.support.requirements import ROOT

NAMES = [f"I{n}" for n in range(1, 14)] + [f"C{n}" for n in range(1, 27)]
ROWS = [
    ["0", "260", "-2", "", *"0123456789", "00db9164", "1e500000", *["68fd1e64"] * 22, "", ""],
    ["1", *[""] * 39],
    ["1", *["7"] * 13, *["ffffffff"] * 26],
]


def lines(rows, separator):
    return "".join(separator.join(row) + "\n" for row in rows)


def with_cell(row, column, value):
    return lines(
        [*ROWS[:row], [*ROWS[row][:column], value, *ROWS[row][column + 1 :]], *ROWS[row + 1 :]], "\t"
    )


RAW = lines(ROWS, "\t")
DECIMALS = [[row[0], *(f"{v}.0" if v else "" for v in row[1:14]), *row[14:]] for row in ROWS]
DEEPCTR = lines([["label", *NAMES], *DECIMALS], ",")
KAGGLE = lines([["Id", "Label", *NAMES], *([str(10**7 + n), *row] for n, row in enumerate(ROWS))], ",")
PADDLE = (
    " ".join(["click:1", *["dense_feature:0.05"] * 13, *(f"{n}:{n * 1000}" for n in range(1, 27))]) + "\n"
)


def read(tmp_path, content):
    path = tmp_path / "rows"
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return read_all(path)


def read_all(path):
    return criteo.Rows(
        *(
            None if parts[0] is None else np.concatenate(parts)
            for parts in zip(*criteo.read(path), strict=True)
        )
    )


def test_raw_rows(tmp_path):
    labels, dense, ids = read(tmp_path, RAW)
    assert labels.tolist() == [0, 1, 1]
    np.testing.assert_allclose(dense[0, :3], [np.log(261), -np.log(3), 0], rtol=1e-6)
    assert ids[0, :2].tolist() == [0xDB9164, 0x1E500000] and set(ids[2]) == {0xFFFFFFFF} != set(ids[1])
    assert (ids[0] == ids[1]).tolist() == [False] * 24 + [True] * 2


VARIANTS = {
    "DeepCTR": DEEPCTR,
    "Kaggle": KAGGLE,
    "Kaggle without header": KAGGLE.partition("\n")[2],
    "gzip": gzip.compress(RAW.encode(), mtime=0),
    "CRLF and BOM": "\ufeff" + DEEPCTR.replace("\n", "\r\n"),
    "UTF-16": RAW.encode("utf-16"),
    "no last newline": RAW[:-1],
    "title and blank lines": "Criteo sample, 2014\n\n" + DEEPCTR.replace("\n", "\n\n,,\n" + "," * 39 + "\n"),
    "semicolons and decimal commas": DEEPCTR.replace(",", ";").replace(".", ","),
    "quotes": lines([[f'"{cell}"' for cell in row] for row in [["label", *NAMES], *ROWS]], ","),
    "other order": lines([row[::-1] for row in [["label", *NAMES], *ROWS]], ","),
    "NA, capitals, lost zeros": RAW.replace("\t\t", "\tNA\t").upper().replace("00DB", "DB"),
}


@pytest.mark.parametrize("block_cells", [1, 1 << 20])
@pytest.mark.parametrize("variant", VARIANTS)
def test_every_form_gives_the_rows_of_the_raw_file(tmp_path, monkeypatch, variant, block_cells):
    expected = read(tmp_path, RAW)
    monkeypatch.setattr(table, "BLOCK_CELLS", block_cells)
    np.testing.assert_equal(read(tmp_path, VARIANTS[variant]), expected)


def test_paddlerec_rows_are_taken_as_they_are(tmp_path):
    labels, dense, ids = read(tmp_path, PADDLE * 2)
    assert (labels.tolist(), ids[1].tolist()) == ([1, 1], list(range(1000, 27_000, 1000)))
    np.testing.assert_allclose(dense, 0.05)


def test_the_test_file_has_no_labels_and_keeps_its_empty_row(tmp_path):
    rows = read(tmp_path, lines([row[1:] for row in ROWS], "\t"))
    assert rows.labels is None
    np.testing.assert_equal(rows.ids, read(tmp_path, RAW).ids)


def test_a_folder_of_parts(tmp_path):
    parts = {
        "part-0.gz": VARIANTS["gzip"],
        "part-1": b"",
        "part-2.csv": (DEEPCTR * 2).encode(),
        "_SUCCESS": b"1",
    }
    for name, content in parts.items():
        (tmp_path / name).write_bytes(content)
    assert read_all(tmp_path).labels.tolist() == [0, 1, 1] * 3


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (RAW + "\n0\t1\n", "line 5: 2 fields"),
        ("0\t1\t5\n" + RAW, "line 2: 40 fields, where the table began with 3"),
        (with_cell(2, 0, "2"), "line 3: field 1 should be a label of 0 or 1"),
        (with_cell(2, 4, "1,234"), "line 3: field 5 should be unambiguous .remove the comma.*'1,234'"),
        (with_cell(0, 1, "0.5"), "line 1: field 2 should be a whole number"),
        (with_cell(2, 39, "1.0E+500"), "line 3: field 40 should be up to eight hexadecimal"),
        (with_cell(1, 5, '"7'), "line 2: a quote is not closed"),
        (DEEPCTR.replace("C7", "C77"), "0 columns C7"),
        (PADDLE + PADDLE.replace("26000", "1000001"), "line 2: field 40 should be an id below"),
        (PADDLE.replace(" 2:", " 3:"), "line 1: field 16 should be 2:VALUE"),
        (VARIANTS["gzip"][:-9], "ended before"),
        (b"PK\x03\x04\x00\x00", "not text"),
        ("", "no rows"),
    ],
    ids=range(13),
)
def test_a_fault_is_named_with_its_file_and_line(tmp_path, content, message):
    with pytest.raises(DataError, match=f"rows.*{message}"):
        read(tmp_path, content)


def write_synthetic(path, count, seed):
    labels, dense, ids = criteo.synthetic(count, seed)
    columns = [labels.astype(int), *np.round(np.expm1(dense)).astype(int).T]
    path.write_text(
        lines(
            zip(*(map(str, c) for c in columns), *(map("{:08x}".format, c) for c in ids.T), strict=True), "\t"
        )
    )
    return path


@pytest.mark.slow
def test_two_async_workers_learn_from_files_and_score_every_row_once(tmp_path):
    train, valid = write_synthetic(tmp_path / "train", 8001, 0), write_synthetic(tmp_path / "valid", 1501, 1)
    options = [
        "--train",
        train,
        "--valid",
        valid,
        "--store",
        "dist_async",
        "--batch-size",
        100,
        "--epochs",
        2,
    ]
    output = gradwire_run("-n", 2, "--servers", 1, ROOT / "examples/ctr.py", *options).succeeded().lines(0)
    metrics = json.loads(output[-1])
    assert (metrics["train_rows"], metrics["valid_rows"], metrics["synthetic"]) == (8001, 1501, False)
    assert metrics["auc"] > 0.65 and "examples/s" in output[0]


@pytest.mark.slow
def test_alone_and_without_files_it_says_that_its_rows_are_synthetic():
    output = (
        run_command([sys.executable, ROOT / "examples/ctr.py", "--epochs", 2]).succeeded().stdout.splitlines()
    )
    metrics = json.loads(output[-1])
    assert "synthetic" in output[0] and metrics["auc"] > 0.7 and metrics["logloss"] < 0.56


KILLED_ONCE = """
import itertools, os
import common, ctr
import gradwire as gw

logloss, calls = ctr.logloss, itertools.count(1)

def logloss_or_die(*arguments):
    if next(calls) == 24 and gw.rank() == 1 and not os.path.exists("killed"):
        os.mkdir("killed")
        os.kill(os.getpid(), 9)
    return logloss(*arguments)

ctr.logloss = logloss_or_die
common.run(ctr.main)
"""


@pytest.mark.slow
def test_it_survives_a_lost_worker_and_leaves_checkpoints_and_a_model(tmp_path):
    job = ["-n", 2, "--servers", 1, "--max-restarts", 1, write_script(tmp_path, KILLED_ONCE)]
    environment = {"PYTHONPATH": ROOT / "examples"}
    outcome = gradwire_run(*job, "--output", "out", cwd=tmp_path, env=environment, timeout_s=400).succeeded()
    metrics = json.loads(outcome.lines(0)[-1])
    assert "was killed by SIGKILL" in outcome.stderr
    assert (metrics["train_rows"], metrics["valid_rows"], metrics["epochs"]) == (33_000, 8000, 3)
    assert metrics["auc"] >= 0.734
    assert (
        list((tmp_path / "out/checkpoints").iterdir())
        and (tmp_path / "out/models/clicks/1/model.onnx").exists()
    )
