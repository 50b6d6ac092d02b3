"""A parameter server with MXNet's KVStore interface. `docs/kvstore.md` is the manual.

Names load at first use, because servers import this package and must not pay for torch.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from gradwire.kv.embedding.collection import EmbeddingCollection
    from gradwire.kv.embedding.modules import Embedding, EmbeddingBag
    from gradwire.kv.optimizers import Optimizer, optimizer
    from gradwire.kv.store.factory import create
    from gradwire.kv.store.interface import KVStore
    from gradwire.kv.trainer.trainer import Trainer

__all__ = [
    "Embedding",
    "EmbeddingBag",
    "EmbeddingCollection",
    "KVStore",
    "Optimizer",
    "Trainer",
    "create",
    "optimizer",
]

_MODULE_BY_NAME = {
    "Embedding": "embedding.modules",
    "EmbeddingBag": "embedding.modules",
    "EmbeddingCollection": "embedding.collection",
    "KVStore": "store.interface",
    "Optimizer": "optimizers",
    "Trainer": "trainer.trainer",
    "create": "store.factory",
    "optimizer": "optimizers",
}


def __getattr__(name: str) -> Any:
    if name not in _MODULE_BY_NAME:
        raise AttributeError(f"module 'gradwire.kv' has no attribute {name!r}")
    value = globals()[name] = getattr(import_module(f"gradwire.kv.{_MODULE_BY_NAME[name]}"), name)
    return value
