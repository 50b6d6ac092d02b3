"""What counts as a source, and how each kind becomes a map-style dataset."""

from collections.abc import Callable
from typing import Any

from torch.utils.data import ConcatDataset, IterableDataset, StackDataset, Subset

from gradwire.errors import UsageError
from gradwire.feed.sampling.order import derive
from gradwire.feed.sampling.seeding import seed_generators
from gradwire.feed.sources.shards import Shards

_BUILDING = -2


def is_map_style(source: Any) -> bool:
    if isinstance(source, (IterableDataset, type, str, bytes)):
        return False
    return hasattr(source, "__getitem__") and hasattr(source, "__len__")


def check_source(source: Any) -> None:
    if not (is_map_style(source) or isinstance(source, Shards) or callable(source)):
        raise _not_a_source(source)


def build_dataset(source: Any) -> Any:
    """Runs the user's code, and overwrites the global random state."""
    if not is_map_style(source) and not isinstance(source, Shards):
        # Each feeder builds its own copy, and a random_split must fall the same way in all of them.
        seed_generators(derive(_BUILDING))
        source = source()
    if isinstance(source, Shards):
        return source.__dataset__()
    if not is_map_style(source):
        raise _not_a_source(source)
    return source


def epoch_setters(dataset: Any) -> list[Callable[[int], object]]:
    """The dataset's `set_epoch`, or those of the datasets within torch's wrappers, which have none."""
    if callable(setter := getattr(dataset, "set_epoch", None)):
        return [setter]
    if isinstance(dataset, Subset):
        return epoch_setters(dataset.dataset)
    if isinstance(dataset, (ConcatDataset, StackDataset)):
        parts = dataset.datasets.values() if isinstance(dataset.datasets, dict) else dataset.datasets
        return [setter for part in parts for setter in epoch_setters(part)]
    return []


def _not_a_source(source: Any) -> UsageError:
    return UsageError(
        f"a {type(source).__name__} is no source for a feed: give a dataset with __getitem__ and __len__, "
        "gw.feed.Shards(files, read) for data that can only be iterated, or a function that returns either"
    )
