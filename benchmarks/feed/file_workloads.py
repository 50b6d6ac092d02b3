"""The data of the benchmark of files, and one shuffled epoch of it from each loader.

A loader takes the data's URL and a folder to cache in, and returns batches that are tensors or dicts of them.
"""

import io
import os
import random
import tarfile
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import datasets
import litdata
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import torch
import webdataset
from PIL import Image
from torch.utils.data import BatchSampler, DataLoader, RandomSampler

import gradwire as gw
from gradwire.feed import Feed, Packed, Parquet, Tar  # like the peers, before the clock starts

PROCESSES = 2
FILES = 8
IMAGES, ROWS, DOCUMENTS = 4096, 1 << 18, 1 << 17
CROP, LENGTH = 224, 1024

Loader = Callable[[str, Path, int], Iterable[Any]]


class Workload(NamedTuple):
    write: Callable[[Path], None]
    batch_size: int
    field: str
    samples: int
    loaders: dict[str, Loader]


def _images(part: int) -> Iterator[dict[str, Any]]:
    """Of 500 by 375 pixels, as many of ImageNet's are."""
    generator = np.random.default_rng(part)
    for number in range(IMAGES // FILES):
        coarse = Image.fromarray(generator.integers(0, 256, (48, 64, 3), np.uint8))
        coarse.resize((500, 375), Image.Resampling.BILINEAR).save(file := io.BytesIO(), "JPEG", quality=90)
        yield {"jpg": file.getvalue(), "cls": number % 10}


def write_images(folder: Path) -> None:
    for part in range(FILES):
        with tarfile.open(_new(folder / f"files/{part}.tar"), "w", format=tarfile.USTAR_FORMAT) as tar:
            for number, record in enumerate(_images(part)):
                for extension, data in (("jpg", record["jpg"]), ("cls", b"%d" % record["cls"])):
                    member = tarfile.TarInfo(f"{part}-{number}.{extension}")
                    member.size = len(data)
                    tar.addfile(member, io.BytesIO(data))
    _optimize(_images, folder, chunk_size=IMAGES // FILES)


def cropped(record: dict[str, Any]) -> dict[str, Any]:
    image = Image.open(io.BytesIO(record["jpg"]))
    left, top = random.randrange(image.width - CROP), random.randrange(image.height - CROP)
    pixels = np.array(image.crop((left, top, left + CROP, top + CROP)))
    return {"image": torch.from_numpy(pixels), "label": int(record["cls"])}


def row_table(part: int, count: int = ROWS // FILES) -> pa.Table:
    generator = np.random.default_rng(part)
    features = pa.FixedSizeListArray.from_arrays(generator.random(16 * count, np.float32), 16)
    users, labels = generator.integers(1 << 40, size=count), generator.integers(2, size=count)
    return pa.table({"features": features, "user": users, "label": labels})


def _rows(part: int) -> Iterator[dict[str, Any]]:
    for row in row_table(part).to_pylist():
        yield row | {"features": torch.tensor(row["features"])}


def write_rows(folder: Path) -> None:
    for part in range(FILES):
        pq.write_table(row_table(part), _new(folder / f"files/{part}.parquet"))
    _optimize(_rows, folder, chunk_size=ROWS // FILES)


def _documents(part: int) -> list[np.ndarray]:
    """Of 512 tokens on average. Each file holds a whole number of rows."""
    generator, count = np.random.default_rng(part), DOCUMENTS // FILES
    tokens = generator.integers(50_000, size=512 * count, dtype=np.int32)
    return np.split(tokens, np.sort(generator.choice(len(tokens) - 1, count - 1, replace=False)) + 1)


def _token_tensors(part: int) -> Iterator[torch.Tensor]:
    yield from map(torch.from_numpy, _documents(part))


def write_tokens(folder: Path) -> None:
    """The peers get rows that are packed already, and give no boundaries."""
    for part in range(FILES):
        documents = _documents(part)
        pq.write_table(pa.table({"input_ids": documents}), _new(folder / f"files/{part}.parquet"))
        rows = pa.FixedSizeListArray.from_arrays(np.concatenate(documents), LENGTH)
        pq.write_table(pa.table({"input_ids": rows}), _new(folder / f"packed/{part}.parquet"))
    _optimize(_token_tensors, folder, chunk_size=512 * DOCUMENTS // FILES, item_loader=litdata.TokensLoader())


def _new(path: Path) -> Path:
    path.parent.mkdir(parents=True, exist_ok=True)
    return path


def _optimize(records: Callable[[int], Iterator[Any]], folder: Path, **options: Any) -> None:
    parts, output = list(range(FILES)), str(folder / "litdata")
    litdata.optimize(records, parts, output, num_workers=1, start_method="fork", verbose=False, **options)


def feed(source: Callable[[str], Any], url: str, cache: Path, batch_size: int) -> Iterable[Any]:
    os.environ["GRADWIRE_CACHE_DIR"] = str(cache)
    return Feed(source(f"{url}/files"), batch_size=batch_size, shuffle=True, feeders=PROCESSES)


def web_dataset(url: str, cache: Path, batch_size: int) -> Iterable[Any]:
    is_remote = url.startswith("s3://")
    shards = f"{url.replace('s3:/', os.environ['AWS_ENDPOINT_URL'])}/files/{{0..{FILES - 1}}}.tar"
    dataset = webdataset.WebDataset(shards, shardshuffle=FILES, cache_dir=str(cache) if is_remote else None)
    return DataLoader(dataset.shuffle(1000).map(cropped), batch_size, num_workers=PROCESSES)


def lit_data(url: str, cache: Path, batch_size: int, **options: Any) -> Iterable[Any]:
    dataset = litdata.StreamingDataset(f"{url}/litdata", shuffle=True, **options)
    return litdata.StreamingDataLoader(dataset, batch_size=batch_size, num_workers=PROCESSES)


def lit_tokens(url: str, cache: Path, batch_size: int) -> Iterable[Any]:
    return lit_data(url, cache, batch_size, item_loader=litdata.TokensLoader(block_size=LENGTH))


def hugging_face(name: str, url: str, cache: Path, batch_size: int, *, iterable: bool) -> Iterable[Any]:
    """Downloads and converts the files once, as `load_dataset` does, and reads whole batches at a time."""
    files = sorted(map(str, gw.storage.cached(f"{url}/{name}", cache_dir=cache).iterdir()))
    dataset = datasets.Dataset.from_parquet(files, cache_dir=str(cache))
    if iterable:
        stream = dataset.to_iterable_dataset(num_shards=64).with_format("torch").shuffle(buffer_size=10_000)
        return DataLoader(stream.batch(batch_size), batch_size=None, num_workers=PROCESSES)
    batches = BatchSampler(RandomSampler(dataset), batch_size, drop_last=False)
    return DataLoader(dataset.with_format("torch"), batch_size=None, sampler=batches, num_workers=PROCESSES)


def _hugging_face_both_ways(name: str) -> dict[str, Loader]:
    return {
        "datasets": partial(hugging_face, name, iterable=False),
        "datasets, iterable": partial(hugging_face, name, iterable=True),
    }


WORKLOADS = {
    "images": Workload(
        *(write_images, 64, "image", IMAGES),
        {
            "gradwire": partial(feed, partial(Tar, transform=cropped)),
            "WebDataset": web_dataset,
            "LitData": partial(lit_data, transform=cropped),
        },
    ),
    "rows": Workload(
        *(write_rows, 1024, "features", ROWS),
        {"gradwire": partial(feed, Parquet), "LitData": lit_data, **_hugging_face_both_ways("files")},
    ),
    "tokens": Workload(
        *(write_tokens, 32, "input_ids", DOCUMENTS * 512 // LENGTH),
        {
            "gradwire": partial(feed, lambda files: Packed(Parquet(files), LENGTH)),
            "LitData": lit_tokens,
            **_hugging_face_both_ways("packed"),
        },
    ),
}
