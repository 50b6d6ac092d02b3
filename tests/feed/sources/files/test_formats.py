"""Each format as other tools write it, and damaged."""

import bz2
import datetime
import gzip
import io
import lzma
import tarfile

import numpy as np
import pytest
import torch

import gradwire as gw
from gradwire.feed import DatasetError, JsonLines, Parquet, Tar
from gradwire.storage import DamagedError
from tests.feed.helpers import feeds_of, plain
from tests.feed.sources.files.writers import pa, pq, tar_bytes, write

LINES = b'{"a": 1}\n{"a": "\xc3\xa9"}\n'
COMPRESSORS = {
    "gzip": lambda data: gzip.compress(data, mtime=0),  # test ids must be equal in every process
    "bz2": bz2.compress,
    "xz": lzma.compress,
    "zstd": lambda data: pa.compress(data, "zstd", asbytes=True),
    "lz4": lambda data: pa.compress(data, "lz4", asbytes=True),
}
MEMBERS = [("1.jpg", b"one"), ("1.cls", b"1"), ("2.jpg", b"two" * 400), ("2.cls", b"2")]
ARCHIVE = tar_bytes(MEMBERS)


def records(kind, tmp_path, content):
    (tmp_path / "data").write_bytes(content)
    return list(kind(tmp_path / "data"))


@pytest.mark.parametrize(
    "content",
    [
        LINES.rstrip(),
        b"\xef\xbb\xbf" + LINES,
        LINES.replace(b"\n", b"\r\n") + b"\x1a",
        b"\xef\xbb\xbf\n" + LINES.replace(b"\n", b" \n\n \t\n\xef\xbb\xbf "),
        *(compress(LINES[:5]) + compress(LINES[5:]) for compress in COMPRESSORS.values()),
    ],
)
def test_json_lines_as_people_save_them(tmp_path, content):
    assert records(JsonLines, tmp_path, content) == [{"a": 1}, {"a": "é"}]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (LINES + b'\n{"a": 3', "line 4 of .*data: its object is cut short"),
        (LINES + b"{'a': 3}\n", "line 3 of .*data: it is not JSON"),
        (LINES.decode().encode("latin-1"), "line 2 of .*data: its byte 8 is not UTF-8"),
        (LINES.decode().encode("utf-16"), "line 1 of .*data: the file is UTF-16"),
        (b'[{"a": 1}]', "line 1 of .*lines=True"),
        (b'{\n "a": 1\n}', "line 1 of .*one whole object"),
        *(
            (compress(LINES * 99)[:-9], f"data is damaged .* {name}")
            for name, compress in COMPRESSORS.items()
        ),
    ],
)
def test_damaged_json_lines_are_named(tmp_path, content, message):
    with pytest.raises(DamagedError, match=message):
        records(JsonLines, tmp_path, content)


@pytest.mark.parametrize("form", [tarfile.USTAR_FORMAT, tarfile.GNU_FORMAT, tarfile.PAX_FORMAT])
def test_tar_follows_webdatasets_convention(tmp_path, form):
    key = f"./v1.0/{'é' * 40}/{'n' * 60}"
    members = [
        ("./v1.0", None),
        (f"{key}.JPG", b"image"),
        ("./v1.0/._note.jpg", b"macOS"),
        ("LICENSE", b"text"),
        (f"{key}.seg.png", b""),
        ("next.jpg", b"x" * 512),
    ]
    expected = [{"__key__": key, "jpg": b"image", "seg.png": b""}, {"__key__": "next", "jpg": b"x" * 512}]
    assert records(Tar, tmp_path, tar_bytes(members, format=form) * 2) == expected * 2


def _with_link():
    archive, link = io.BytesIO(), tarfile.TarInfo("1.jpg")
    link.type, link.linkname = tarfile.LNKTYPE, "0.jpg"
    with tarfile.open(fileobj=archive, mode="w") as tar:
        tar.addfile(link)
    return archive.getvalue()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (ARCHIVE[:3000], "at byte 2048, after 1: it is cut short"),
        (ARCHIVE[:2048], "at byte 2048, after 1: .* no end marker"),
        (ARCHIVE[:2050] + b"?" + ARCHIVE[2051:], "at byte 2048, after 1: a header there is damaged"),
        (LINES * 99, "at byte 0: .* no tar file"),
        (tar_bytes(MEMBERS[::2] + MEMBERS[1::2]), "files of 1 are not next to each other"),
        (tar_bytes(MEMBERS[:1] * 2), r"1\.jpg twice"),
        (_with_link(), r"1\.jpg is a link"),
    ],
    ids=range(7),
)
def test_a_damaged_tar_is_named(tmp_path, content, message):
    with pytest.raises(DamagedError, match=f"cannot read .*data .*{message}"):
        records(Tar, tmp_path, content)


def test_parquet_values_keep_their_meaning(tmp_path):
    day = datetime.date(2020, 2, 29)
    columns = {
        "small": pa.array([1, None], pa.int8()),
        "huge": pa.array([2**64 - 1, 0], pa.uint64()),
        "single": pa.array([0.1, None], pa.float32()),
        "tokens": pa.array([[1, 2], []], pa.large_list(pa.uint16())),
        "pixels": pa.array([[1, 2], [3, 4]], pa.list_(pa.float32(), 2)),
        "holes": pa.array([[1], [None, 2]]),
        "image": pa.array([{"bytes": b"x", "path": None}] * 2),
        "kind": pa.array(["a", "b"]).dictionary_encode(),
        "day": pa.array([day, None]),
        "__index_level_0__": pa.array([7, 9]),
    }
    pq.write_table(pa.table(columns), tmp_path / "a.parquet")
    pq.write_table(pa.table(columns).slice(0, 0), tmp_path / "empty.parquet")
    image = {"bytes": b"x", "path": None}
    expected = [
        [
            1,
            2**64 - 1,
            np.float32(0.1),
            np.uint16([1, 2]),
            np.float32([1, 2]),
            np.int64([1]),
            image,
            "a",
            day,
        ],
        [None, 0, None, np.uint16([]), np.float32([3, 4]), [None, 2], image, "b", None],
    ]
    assert plain(list(Parquet(tmp_path))) == plain(
        [dict(zip(columns, row, strict=False)) for row in expected]
    )
    (batch,) = feeds_of(1, Parquet(tmp_path, columns=["pixels", "kind"]), batch_size=2)[0]
    assert plain(batch) == plain({"pixels": torch.tensor([[1.0, 2], [3, 4]]), "kind": ["a", "b"]})


def test_a_large_row_group_is_read_in_pieces(tmp_path):
    pq.write_table(pa.table({"ids": [[n] * (n % 3) for n in range(20_000)]}), tmp_path / "a.parquet")
    (batch,) = feeds_of(1, Parquet(tmp_path), batch_size=20_000, collate_fn=list)[0]
    assert [record["ids"].tolist() for record in batch] == [[n] * (n % 3) for n in range(20_000)]


def test_a_column_that_a_file_lacks_is_named(tmp_path):
    write(tmp_path / "a.parquet", range(3))
    pq.write_table(pa.table({"id": [3]}), tmp_path / "b.parquet")
    with pytest.raises(gw.UsageError, match=r"b\.parquet has no column 'text', only id"):
        len(Parquet(tmp_path))
    assert list(Parquet(tmp_path, columns=["id"])) == [{"id": number} for number in range(4)]


def test_damaged_parquet_is_named(tmp_path):
    write(path := tmp_path / "a.parquet", range(100))
    content = path.read_bytes()
    with pytest.raises(DamagedError, match=r"data ends at byte \d+ with no footer"):
        records(Parquet, tmp_path, content[:-1])
    start = pq.read_metadata(path).row_group(2).column(0).data_page_offset
    path.write_bytes(content[:start] + b"\xff" * 16 + content[start + 16 :])
    with pytest.raises(DatasetError, match=r"a\.parquet in row group 2, which starts at row 50"):
        list(feeds_of(1, Parquet(path), batch_size=10)[0])
