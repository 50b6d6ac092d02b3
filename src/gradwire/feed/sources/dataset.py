"""What counts as a source, and how each kind becomes a map-style dataset."""

from collections.abc import Callable, Iterable, Mapping
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset

from gradwire.errors import UsageError
from gradwire.feed.sampling.order import derive
from gradwire.feed.sampling.seeding import seed_generators
from gradwire.feed.sources.base import OrderedDataset, Source, digest

_BUILDING = -2


def is_map_style(source: Any) -> bool:
    """Whether it is the user's own dataset. Ours have a length only once they have been built."""
    if isinstance(source, (IterableDataset, Source, type, str, bytes)):
        return False
    return hasattr(source, "__getitem__") and hasattr(source, "__len__")


def check_source(source: Any) -> None:
    if isinstance(source, Mapping) and source and all(isinstance(key, str) for key in source):
        raise UsageError(f"a feed takes one dataset, not a dict of them: pass source[{next(iter(source))!r}]")
    if not (is_map_style(source) or isinstance(source, Source) or callable(source)):
        raise _not_a_source(source)


def build_dataset(source: Any) -> Any:
    """Runs the user's code, and overwrites the global random state."""
    if not is_map_style(source) and not isinstance(source, Source):
        # Each feeder builds its own copy, and a random_split must fall the same way in all of them.
        seed_generators(derive(_BUILDING))
        source = source()
    if isinstance(source, Source):
        return source.__dataset__()
    if not is_map_style(source):
        raise _not_a_source(source)
    return source


def epoch_setters(dataset: Any) -> list[Callable[[int], object]]:
    """The dataset's `set_epoch`, or those of the datasets within wrappers, which have none."""
    if callable(setter := getattr(dataset, "set_epoch", None)):
        return [setter]
    return [setter for part in _parts(dataset) for setter in epoch_setters(part)]


def fingerprint_of(dataset: Any) -> int:
    """Changes with the files behind a dataset that has been built. 0 if it has none that we know of."""
    if isinstance(dataset, Source):
        dataset = dataset.__dataset__()
    if isinstance(dataset, OrderedDataset):
        return dataset.fingerprint
    inner = [fingerprint_of(part) for part in _parts(dataset)]
    return digest(inner) if any(inner) else 0


def _parts(dataset: Any) -> Iterable[Any]:
    if isinstance(dataset, OrderedDataset):
        return dataset.parts
    if isinstance(dataset, Subset):
        return [dataset.dataset]
    if isinstance(dataset, (ConcatDataset, StackDataset)):
        return dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
    return []


def _not_a_source(source: Any) -> UsageError:
    return UsageError(
        f"a {type(source).__name__} is no source for a feed: give a dataset with __getitem__ and __len__, "
        "gw.feed.Parquet, Tar or JsonLines for files of those formats, gw.feed.Shards(files, read) for data "
        "that can only be iterated, or a function that returns one of these"
    )
