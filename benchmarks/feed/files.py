"""Sources that are files, beside other loaders. Run `benchmarks/feed/install_peers` first.

A turn is one whole shuffled epoch in a fresh process, timed from building the loader to its last batch.
"""

import argparse
import json
import multiprocessing
import os
import shutil
import statistics
import sys
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ProcessPoolExecutor
from itertools import islice
from pathlib import Path
from typing import Any

import psutil
import pyarrow.parquet as pq
import torch

import gradwire as gw
from tests.storage.minio import Minio
from tests.support.requirements import TOOLS

PARTS = ("images", "rows", "tokens", "growth")
CASES = ("local", "cold", "cached")  # the last two from MinIO
# Nothing may leave the host.
QUIET = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}


def in_a_fork(function: Callable[..., Any], *arguments: Any) -> Any:
    with ProcessPoolExecutor(1, multiprocessing.get_context("fork")) as pool:
        return pool.submit(function, *arguments).result(600)


def samples_per_s(part: str, name: str, url: str, cache: Path) -> float:
    from benchmarks.feed.file_workloads import WORKLOADS

    workload, count = WORKLOADS[part], 0
    cache.mkdir(parents=True, exist_ok=True)
    started = finished = time.perf_counter()
    for batch in workload.loaders[name](url, cache, workload.batch_size):
        values = batch[workload.field] if isinstance(batch, dict) else batch
        values.reshape(-1)[::512].sum()  # a step reads every page
        count, finished = count + len(values), time.perf_counter()
    if not 0.99 * workload.samples <= count <= workload.samples:  # LitData drops the end of each chunk
        raise RuntimeError(f"{name} gave {count} of {workload.samples} samples")
    return count / (finished - started)


def race(part: str, folder: Path, scratch: Path, options: argparse.Namespace) -> None:
    from benchmarks.feed.file_workloads import WORKLOADS

    names = [name for name in WORKLOADS[part].loaders if name not in options.without]
    data, bucket = folder / part, f"s3://data/{part}"
    if not (data / "litdata/index.json").exists():
        in_a_fork(WORKLOADS[part].write, data)
    if options.cases != ["local"]:
        in_a_fork(gw.storage.copy, data, bucket)
    kept = {name: folder / "caches" / part / name for name in names}
    for name in names:
        if not kept[name].exists():
            in_a_fork(samples_per_s, part, name, str(data), kept[name])
    # LitData's S3 client refuses plain HTTP, which is all that this MinIO speaks.
    rates: dict[str, dict[str, list[float]]] = {
        case: {name: [] for name in names if case == "local" or name != "LitData"} for case in options.cases
    }
    for _ in range(options.turns):
        for case in options.cases:
            for name in rates[case]:
                if case == "cold":
                    shutil.rmtree(scratch / part / name, ignore_errors=True)
                place = (str(data), kept[name]) if case == "local" else (bucket, scratch / part / name)
                rates[case][name].append(in_a_fork(samples_per_s, part, name, *place))
    for case, by_name in rates.items():
        ours = statistics.median(by_name["gradwire"])
        for name in by_name:
            rate = statistics.median(by_name[name])
            ratio = "" if name == "gradwire" else f"   gradwire is {ours / rate:.2f}x"
            print(f"{part:8}{case:8}{name:20}{rate:10,.0f} samples/s{ratio}", flush=True)


def resume(data: Path, cache: Path, size: int) -> tuple[float, int]:
    """The seconds to the first batch, from the middle of an epoch, and the memory 100 batches later."""
    os.environ["GRADWIRE_CACHE_DIR"] = str(cache)
    gw.init()
    started = time.perf_counter()
    feed = gw.Feed(gw.feed.Parquet(data), batch_size=1024, shuffle=True)
    feed.load_state_dict(feed.state_dict() | {"position": size // 2, "size": size})
    next(batches := iter(feed))
    seconds = time.perf_counter() - started
    for _ in islice(batches, 100):
        pass
    return seconds, psutil.Process().memory_info().rss


def growth(folder: Path) -> None:
    from benchmarks.feed.file_workloads import row_table

    rows = 1 << 17
    for files in (2, 20):
        data, cache = folder / f"growth-{files}", folder / "caches/growth"
        if not data.exists():
            data.mkdir()
            for part in range(files):
                pq.write_table(row_table(part, rows), data / f"{part}.parquet")
            in_a_fork(resume, data, cache, files * rows)
        seconds, nbytes = map(
            statistics.median,
            zip(*(in_a_fork(resume, data, cache, files * rows) for _ in range(3)), strict=True),
        )
        print(f"{files * rows:>9,} rows: resumes in {seconds * 1e3:.0f} ms, and takes {nbytes / 1e6:.0f} MB")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--parts", nargs="+", choices=PARTS, default=PARTS)
    parser.add_argument("--cases", nargs="+", choices=CASES, default=CASES)
    parser.add_argument("--without", nargs="+", default=[], help="loaders to leave out")
    parser.add_argument("--turns", type=int, default=3)
    parser.add_argument("--folder", type=Path, help="keeps the data for another run")
    options = parser.parse_args()
    sys.path.append(str(TOOLS / "loaders"))
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as temporary:
        scratch = Path(temporary)
        (folder := (options.folder or scratch / "kept").resolve()).mkdir(exist_ok=True)
        minio = Minio(scratch)
        os.environ.update(QUIET | minio.environment, GRADWIRE_RUNS_DIR=temporary, HF_HOME=temporary)
        minio.start()
        try:
            client = minio.client()
            client.create_bucket(Bucket="data")
            # WebDataset reads with curl.
            rule = {
                "Effect": "Allow",
                "Principal": "*",
                "Action": "s3:GetObject",
                "Resource": "arn:aws:s3:::data/*",
            }
            client.put_bucket_policy(
                Bucket="data", Policy=json.dumps({"Version": "2012-10-17", "Statement": [rule]})
            )
            for part in options.parts:
                growth(folder) if part == "growth" else race(part, folder, scratch, options)
        finally:
            minio.kill()


if __name__ == "__main__":
    main()
