"""Many tables, looked up in one request to each shard."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn

from gradwire.collectives import eager
from gradwire.errors import UsageError
from gradwire.kv.embedding.features import look_up, prefetch
from gradwire.kv.embedding.modules import Embedding, EmbeddingBag

# By feature: its ids, or the arguments of its table's forward.
Features = Mapping[str, Tensor | tuple[Any, ...]]


class EmbeddingCollection(nn.Module):
    """Gives `{name: tables[name](ids)}`, with one request to each shard. The gradients go back in one too.

    The tables may differ in every option, and several names may have the same one. They are this module's
    children, so they are trained, saved and exported as any other, and may be called alone.
    """

    def __init__(self, tables: Mapping[str, Embedding | EmbeddingBag]) -> None:
        super().__init__()
        if not isinstance(tables, Mapping):
            raise UsageError(f"kv: an EmbeddingCollection takes a dict of tables by name, not {tables!r:.80}")
        for name, table in tables.items():
            if not isinstance(table, Embedding | EmbeddingBag):
                raise UsageError(
                    f"kv: feature {name!r} needs a gw.kv.Embedding or EmbeddingBag, not {table!r:.80}"
                )
            try:
                self.add_module(name, table)
            except (KeyError, TypeError) as error:
                raise UsageError(
                    f"kv: torch takes no module called {name!r} ({error.args[0]}); rename the feature"
                ) from None
        self._names = dict.fromkeys(tables)

    def __getitem__(self, name: str) -> Any:
        """A feature's table."""
        if name not in self._names:
            raise UsageError(f"kv: there is no feature {name!r}; the collection has {list(self._names)}")
        return getattr(self, name)

    def forward(self, features: Features) -> dict[str, Tensor]:
        """Takes any of the features, each as its ids or as a tuple of a bag's arguments."""
        calls = self._calls(features)
        fused = {name: call for name, call in calls.items() if _is_fusible(call[0])}
        outputs = _look_up(fused) if fused else {}
        return {name: outputs[name] if name in fused else table(*own) for name, (table, own) in calls.items()}

    def prefetch(self, features: Features) -> None:
        """Starts to fetch the rows of a coming `forward(features)`. It never changes a synchronous result."""
        calls = self._calls(features).values()
        fused = [table.__feature__(*own) for table, own in calls if _is_fusible(table)]
        prefetch([(feature.table, feature.ids) for feature in fused], "EmbeddingCollection.prefetch")

    def _calls(self, features: Features) -> dict[str, tuple[Any, tuple[Any, ...]]]:
        if not isinstance(features, Mapping):
            raise UsageError(f"kv: an EmbeddingCollection takes a dict of ids by name, not {features!r:.80}")
        # torch's collate and pin_memory turn a tuple into a list.
        return {
            name: (self[name], tuple(own) if isinstance(own, tuple | list) else (own,))
            for name, own in features.items()
        }


def _is_fusible(table: nn.Module) -> bool:
    return isinstance(table, Embedding | EmbeddingBag) and table.__is_fusible__()


@eager
def _look_up(calls: Mapping[str, tuple[Any, tuple[Any, ...]]]) -> dict[str, Tensor]:
    features = [table.__feature__(*own) for table, own in calls.values()]
    return dict(zip(calls, look_up(features, "EmbeddingCollection.forward"), strict=True))
