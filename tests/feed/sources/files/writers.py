"""The same numbered records, in each format."""

import gzip
import io
import json
import tarfile

import pytest

import gradwire as gw

pa = pytest.importorskip("pyarrow")
pq = pytest.importorskip("pyarrow.parquet")


def tar_bytes(members, **options):
    archive = io.BytesIO()
    with tarfile.open(fileobj=archive, mode="w", **options) as tar:
        for name, data in members:
            info = tarfile.TarInfo(name)
            info.size, info.type = (0, tarfile.DIRTYPE) if data is None else (len(data), tarfile.REGTYPE)
            tar.addfile(info, io.BytesIO(data or b""))
    return archive.getvalue()


def write(path, numbers, filler=lambda number: "x" * (number % 7)):
    path.parent.mkdir(parents=True, exist_ok=True)
    records = [{"id": number, "text": filler(number)} for number in numbers]
    if path.suffix == ".parquet":
        return pq.write_table(pa.Table.from_pylist(records), path, row_group_size=25)
    if ".tar" in path.name:
        data = tar_bytes(
            (f"{r['id']}.{key}", str(value).encode()) for r in records for key, value in r.items()
        )
    else:
        data = "".join(f"{json.dumps(record)}\n" for record in records).encode()
    return path.write_bytes(gzip.compress(data, 1) if path.suffix == ".gz" else data)


def write_parts(folder, kind, files=4, each=50, **options):
    for number in range(files):
        write(folder / f"part-{number:02}.{kind}", range(number * each, (number + 1) * each), **options)
    return folder


def number_of(record):
    return int(record["id"])


def source_of(kind, files, transform=number_of, **options):
    name = {"parquet": "Parquet", "tar": "Tar", "jsonl": "JsonLines"}[kind.partition(".")[0]]
    return getattr(gw.feed, name)(files, transform=transform, **options)
