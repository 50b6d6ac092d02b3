"""Batches for training, made in the worker, in a job's feeders or in a service. See `docs/feed.md`.

Names load at first use, so that nobody imports gRPC or torch without needing it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwire.feed.aws.reader import AwsReader
    from gradwire.feed.client.feed import Feed
    from gradwire.feed.client.service import Service
    from gradwire.feed.errors import DatasetError
    from gradwire.feed.sources.files.json_lines import JsonLines
    from gradwire.feed.sources.files.parquet import Parquet
    from gradwire.feed.sources.files.tar import Tar
    from gradwire.feed.sources.mix import Mix
    from gradwire.feed.sources.packed import Packed
    from gradwire.feed.sources.shards import Shards

__all__ = [
    "AwsReader",
    "DatasetError",
    "Feed",
    "JsonLines",
    "Mix",
    "Packed",
    "Parquet",
    "Service",
    "Shards",
    "Tar",
]

_MODULE_BY_NAME = {
    "AwsReader": "aws.reader",
    "DatasetError": "errors",
    "Feed": "client.feed",
    "JsonLines": "sources.files.json_lines",
    "Mix": "sources.mix",
    "Packed": "sources.packed",
    "Parquet": "sources.files.parquet",
    "Service": "client.service",
    "Shards": "sources.shards",
    "Tar": "sources.files.tar",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(import_module(f"{__name__}.{_MODULE_BY_NAME[name]}"), name)
