"""Hugging Face's datasets, the files that they write, and the manual's programs."""

import re

import pytest
import torch

import gradwire as gw
from tests.feed.helpers import feeds_of, indices
from tests.support.jobs import gradwire_run, write_script
from tests.support.requirements import ROOT

PAGE = (ROOT / "docs/sources.md").read_text()


@pytest.fixture
def rows(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    datasets = pytest.importorskip("datasets")
    return datasets.Dataset.from_dict({"id": range(60), "input_ids": [[n + 1] * (n % 4) for n in range(60)]})


def ids(source, **options):
    def collate(samples):
        return torch.tensor([int(sample["id"]) for sample in samples])

    return indices(feeds_of(1, source, batch_size=8, shuffle=True, collate_fn=collate, **options)[0])


def test_a_dataset_and_its_files_work_as_they_are(rows, tmp_path):
    rows.to_parquet(tmp_path / "a/train.parquet")
    rows.to_json(tmp_path / "b/train.json")
    rows.to_pandas().set_index(rows.to_pandas().id.values * 3).to_parquet(tmp_path / "pandas.parquet")
    files = (
        gw.feed.Parquet(tmp_path / "a"),
        gw.feed.JsonLines(tmp_path / "b"),
        gw.feed.Parquet(tmp_path / "pandas.parquet"),
    )
    expected = indices(feeds_of(1, range(60), batch_size=8, shuffle=True)[0])
    for source in (rows, rows.with_format("torch"), *files):
        assert ids(source) == expected
        (batch,) = feeds_of(1, gw.feed.Packed(source, 10), batch_size=9)[0]
        assert batch["input_ids"].flatten().tolist() == [token for row in rows["input_ids"] for token in row]
    assert list(files[2][0]) == ["id", "input_ids"]
    with pytest.raises(gw.UsageError, match=r"pass source\['train'\]"):
        gw.Feed({"train": rows}, batch_size=1)


def test_the_recipe_for_a_streaming_dataset(rows):
    names = {"gw": gw, "stream": rows.to_iterable_dataset(num_shards=4).filter(lambda row: row["id"] % 3)}
    exec(re.search(r"```python\n(def read_shard.*?)```", PAGE, re.S)[1], names)
    assert sorted(seen := ids(names["source"])) == [n for n in range(60) if n % 3] != seen


@pytest.mark.slow
def test_the_pages_program_runs_as_printed(tmp_path):
    pytest.importorskip("pyarrow")
    arguments, output = re.search(r"```console\n\$ gradwire run (.*?)\n(.*?)```", PAGE, re.S).groups()
    write_script(tmp_path, re.search(r"```python\n(.*?)```", PAGE, re.S)[1], arguments.split()[-1])
    outcome = gradwire_run(*arguments.split(), cwd=tmp_path).succeeded()
    assert (outcome.stdout, outcome.stderr) == (output, "")
