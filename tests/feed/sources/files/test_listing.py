import pytest

import gradwire as gw
from gradwire.feed import JsonLines, Parquet
from tests.feed.sources.files.writers import number_of, pa, pq, write


@pytest.fixture
def folder(tmp_path, monkeypatch):
    for number, name in enumerate(
        ["a-08.jsonl", "a-09.jsonl.gz", "a-10.json", "deep/er/b.ndjson", "part-00000"]
    ):
        write(tmp_path / name, [number])
    for name in ["_SUCCESS", ".a-08.jsonl.crc", "_temporary/0/c.jsonl", "README.md", "dataset_info.json"]:
        write(tmp_path / name, [99])
    (tmp_path / "empty.jsonl").touch()
    write(tmp_path / "empty.jsonl.gz", [])
    monkeypatch.chdir(tmp_path)
    return tmp_path


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        (".", [0, 1, 2, 3, 4]),
        ("deep/", [3]),
        ("a-*", [0, 1, 2]),
        ("*.json", [2]),
        ("**/*json", [2, 3]),
        ("de*", [3]),
        ("a-0[!8].jsonl.g?", [1]),
        ("a-{08..10}.json*", [0, 1, 2]),
        (["deep", "a-{10.json,08.jsonl}"], [3, 2, 0]),
        ({"part-00000", "a-08.jsonl"}, [0, 4]),
    ],
)
def test_folders_globs_and_lists_mean_the_data_and_nothing_else(folder, caplog, files, expected):
    assert list(JsonLines(files, transform=number_of)) == expected and not caplog.text


def test_paths_are_taken_as_they_come(folder):
    assert list(JsonLines(folder.glob("a-*"), transform=number_of)) == [0, 1, 2]
    write(folder / "x[1]/a.jsonl", [7])
    assert list(JsonLines(folder / "x[1]", transform=number_of)) == [7]


def test_files_that_are_left_out_are_reported(folder, caplog):
    (folder / "more.txt").write_text("{}")
    assert len(JsonLines(folder)) == 5 and "such as more.txt" in caplog.text


@pytest.mark.parametrize(
    ("build", "message"),
    [
        (lambda: JsonLines("absent"), "no such file"),
        (lambda: JsonLines("*.absent"), "no file matches"),
        (lambda: JsonLines([]), "empty list"),
        (lambda: JsonLines(3), "a path or a URL"),
        (lambda: Parquet("deep"), r"only such as er/b\.ndjson"),
        (lambda: Parquet(".", columns="id"), "list of names"),
        (lambda: JsonLines(".", window_bytes=0), "window_bytes"),
    ],
)
def test_what_names_no_data_is_refused(folder, build, message):
    with pytest.raises(gw.Error, match=message):
        len(build())


def test_a_delta_table_is_refused(folder):
    write(folder / "_delta_log/0.json", [0])
    with pytest.raises(gw.UsageError, match="Delta table"):
        len(Parquet(folder))


def test_the_columns_in_folder_names_come_back(tmp_path):
    rows = [{"id": 0, "label": 3, "city": "a/b c"}, {"id": 1, "label": None, "city": "007"}]
    pq.write_to_dataset(pa.Table.from_pylist(rows), tmp_path, partition_cols=["label", "city"])
    assert sorted(Parquet(tmp_path), key=number_of) == rows
    assert list(Parquet(f"{tmp_path}/*/*/*.parquet", columns=["label"])) == [{"label": 3}, {"label": None}]
