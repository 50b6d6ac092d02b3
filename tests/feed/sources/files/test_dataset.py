"""What holds for files of every format."""

import importlib
import json
import os
import shutil
from contextlib import closing

import pytest
import torch

import gradwire as gw
from gradwire.feed import DatasetError
from gradwire.feed.sources.files import cache as cache_module
from gradwire.feed.sources.files import format as format_module
from tests.feed.helpers import feeds_of, indices, plain
from tests.feed.sources.files.writers import number_of, source_of, write, write_parts
from tests.storage.minio import bucket, minio
from tests.support.pool import shared_pool
from tests.support.requirements import ROOT
from tests.support.web import web_server

__all__ = ["bucket", "minio"]

each_kind = pytest.mark.parametrize("kind", ["parquet", "tar", "jsonl.gz"])
WINDOW_BY_KIND = {"parquet": 6_000, "tar": 200_000, "jsonl": 5_000}  # a quarter of 400 records, or so


def windowed(kind, files, **options):
    return source_of(kind, files, window_bytes=WINDOW_BY_KIND[kind.partition(".")[0]], **options)


def epoch(source, **options):
    return indices(feeds_of(1, source, **{"batch_size": 16, "shuffle": True, **options})[0])


def noise(number):
    return os.urandom(1000).hex()


@each_kind
def test_files_are_shuffled_as_the_same_data_in_memory_is(tmp_path, kind):
    source = source_of(kind, write_parts(tmp_path, kind))
    assert epoch(source, seed=5) == epoch(range(200), seed=5)
    assert epoch(source, shuffle=False) == list(source) == list(range(200)) and source[-1] == 199


@each_kind
def test_beyond_one_window_any_workers_resume_anywhere_and_get_each_record_once(tmp_path, kind):
    source = windowed(kind, write_parts(tmp_path, kind, files=8))
    (feed,) = feeds_of(1, source, batch_size=16, shuffle=True)
    first, second = indices(feed), indices(feed)
    assert sorted(first) == sorted(second) == list(range(400)) and first != second
    assert first != epoch(range(400)) and len({number // 50 for number in first[:50]}) > 1
    for position in (1, 131, 399):
        feeds = feeds_of(3, source, global_batch_size=7, shuffle=True)
        for each in feeds:
            each.load_state_dict(feed.state_dict() | {"epoch": 0, "position": position, "size": 400})
        assert indices(share for step in zip(*feeds, strict=True) for share in step) == first[position:]


@each_kind
def test_a_later_start_scans_nothing_and_a_lost_cache_changes_nothing(tmp_path, cache, monkeypatch, kind):
    expected = epoch(windowed(kind, write_parts(tmp_path, kind)))
    with monkeypatch.context() as patch:
        patch.setattr(format_module, "read_range", None)
        assert epoch(windowed(kind, tmp_path)) == expected
    for number, block in enumerate(cache.glob("*/blocks/*")):  # evicted, or left short by a power cut
        block.unlink() if number % 2 else os.truncate(block, block.stat().st_size - 8)
    assert epoch(windowed(kind, tmp_path)) == expected


@each_kind
def test_a_changed_file_is_noticed_and_a_copied_one_is_not(tmp_path, caplog, kind):
    def feed_of(folder):
        return feeds_of(1, source_of(kind, folder), batch_size=16, shuffle=True)[0]

    feed = feed_of(write_parts(tmp_path / "a", kind))
    next(iter(feed))
    within, rest, between = feed.state_dict(), indices(feed), feed.state_dict()
    (
        copy := feed_of(shutil.copytree(tmp_path / "a", tmp_path / "b", copy_function=shutil.copy))
    ).load_state_dict(within)
    assert indices(copy) == rest
    write(tmp_path / f"a/part-01.{kind}", [50, 58, *range(52, 58), 51, *range(59, 100)])
    (changed := feed_of(tmp_path / "a")).load_state_dict(within)
    with pytest.raises(gw.UsageError, match="a file has changed since"):
        next(iter(changed))
    changed.load_state_dict(between)
    assert not caplog.text and len(indices(changed)) == 200 and "on other data" in caplog.text


def test_a_file_that_changes_while_it_is_read_is_named(tmp_path):
    batches = iter(feeds_of(1, source_of("jsonl", write_parts(tmp_path, "jsonl")), batch_size=10)[0])
    next(batches)
    write(tmp_path / "part-00.jsonl", range(1, 60))
    with pytest.raises(DatasetError, match=r"part-00\.jsonl has changed since it was opened"):
        next(batches)


@pytest.mark.parametrize(
    ("kind", "place"), [("parquet", "row 3"), ("jsonl.gz", "line 4"), ("tar", r"the record at byte \d+")]
)
def test_a_failing_transform_is_given_its_place(tmp_path, kind, place):
    source = source_of(
        kind, write_parts(tmp_path, kind), transform=lambda record: 1 / (number_of(record) - 53)
    )
    with pytest.raises(DatasetError, match=rf"sample 53 \({place} of .*part-01\.{kind}\) raised ZeroDiv"):
        epoch(source)


def test_the_cache_keeps_to_its_limit(tmp_path, cache, monkeypatch):
    monkeypatch.setenv("GRADWIRE_CACHE_MB", "1")
    write_parts(tmp_path, "jsonl.gz", files=80, each=20, filler=noise)
    with pytest.raises(gw.UsageError, match=r"need 4 MB .* raise GRADWIRE_CACHE_MB"):
        len(source_of("jsonl", tmp_path))
    (feed,) = feeds_of(1, source_of("jsonl", tmp_path, window_bytes=250_000), batch_size=50, shuffle=True)
    seen, most = [], 0
    for batch in feed:
        seen += batch.tolist()
        most = max(most, sum(map(_size, cache.glob("*/blocks/*"))))
    assert sorted(seen) == list(range(1600)) and 500_000 < most < 1.2 * 2**20


def _size(path):
    try:
        return path.stat().st_size
    except FileNotFoundError:
        return 0


def test_a_frozen_holder_of_a_lock_delays_nobody_for_ever(monkeypatch):
    monkeypatch.setattr(cache_module, "_PATIENCE_S", 0.05)
    cache, done = cache_module.Cache(), []

    def while_holding(beat):
        for wait in (False, True):
            cache.once("key", lambda: False, lambda _, wait=wait: done.append(wait), wait)

    cache.once("key", lambda: False, while_holding, wait=True)
    assert done == [True]


@pytest.mark.parametrize("kind", ["parquet", pytest.param("tar.gz", marks=pytest.mark.slow)])
def test_four_feeders_fetch_the_data_once(tmp_path, cache, kind):
    pytest.importorskip("aiohttp")
    write_parts(tmp_path, kind, files=8, filler=noise)
    total = sum(path.stat().st_size for path in tmp_path.iterdir())

    def read(url, cache):
        for module in ("fsspec.implementations.http", "pyarrow.parquet"):  # once, and not in each feeder
            importlib.import_module(module)
        os.environ["GRADWIRE_CACHE_DIR"], before = cache, os.environ["GRADWIRE_CACHE_DIR"]
        with closing(gw.Feed(source_of(kind, url), batch_size=16, shuffle=True, feeders=4)) as feed:
            os.environ["GRADWIRE_CACHE_DIR"] = before
            return indices(feed)

    with web_server(tmp_path) as web:
        (seen,) = shared_pool(workers=1).run(read, f"{web.url}/part-{{00..07}}.{kind}", str(cache))
    assert seen == epoch(range(400)) and 0.9 * total < sum(web.sent) <= 1.2 * total


def test_a_jobs_feeders_make_the_batches_that_workers_would(tmp_path):
    def augment(record):
        return record["id"] + torch.rand(())

    def read(source):
        feed = gw.Feed(source, global_batch_size=32, shuffle=True)
        return plain([list(feed), list(feed)]), feed.state_dict()

    source = windowed("parquet", write_parts(tmp_path, "parquet", files=8), transform=augment)
    expected = [
        (plain([list(feed), list(feed)]), feed.state_dict())
        for feed in feeds_of(3, source, global_batch_size=32, shuffle=True)
    ]
    assert shared_pool(workers=3, feeders=2).run(read, source) == expected


@pytest.mark.service
@each_kind
def test_files_in_a_bucket_give_the_order_of_local_ones(tmp_path, cache, bucket, kind):
    gw.storage.copy(write_parts(tmp_path, kind, files=2, each=6), f"{bucket}/data")
    gw.storage.open(f"{bucket}/data/_SUCCESS", "w").close()
    expected = epoch(windowed(kind, tmp_path))
    assert epoch(windowed(kind, f"{bucket}/data")) == expected
    for block in cache.glob("*/blocks/*"):
        block.unlink()
    assert epoch(windowed(kind, f"{bucket}/da*/part-*.{kind}")) == expected


def stored_sources(folder):
    """Their states and orders are a stored format."""
    files = windowed("jsonl", write_parts(folder, "jsonl", files=8))
    documents = windowed("jsonl", folder, transform=lambda record: [record["id"]] * (record["id"] % 5))
    return {
        "windows": files,
        "tar": windowed("tar", write_parts(folder / "_tar", "tar", files=8)),
        "mix": gw.feed.Mix([files, range(1000, 1030)], [2, 1]),
        "packed": gw.feed.Packed(documents, 2),
    }


def test_stored_states_point_at_the_same_samples(tmp_path):
    stored = json.loads((ROOT / "tests/feed/fixtures/states_v1_sources.json").read_text())
    for name, source in stored_sources(tmp_path).items():
        (feed,) = feeds_of(1, source, batch_size=8, shuffle=True)
        feed.load_state_dict(stored[name]["state"])
        batch = next(iter(feed))
        assert (batch["input_ids"] if name == "packed" else batch).tolist() == stored[name]["next"]
