"""Rebuilds the containers that a batch is made of."""

import copy
import dataclasses
from collections.abc import Callable, Mapping, MutableMapping
from typing import Any


def map_items(function: Callable[..., Any], nest: Any, *others: Any) -> Any:
    """A copy of a mapping, list, tuple or dataclass, with `function` applied to each item.

    As with `map`, it also gets the matching item of each of `others`. Any other `nest` is returned as it is.
    """
    if isinstance(nest, Mapping):
        mapped = {key: function(value, *(other[key] for other in others)) for key, value in nest.items()}
        if not isinstance(nest, MutableMapping):
            return mapped
        result = copy.copy(nest)
        result.update(mapped)
        return result
    if isinstance(nest, (list, tuple)):
        items = list(map(function, nest, *others))
        return type(nest)(*items) if hasattr(nest, "_fields") else type(nest)(items)
    if dataclasses.is_dataclass(nest) and not isinstance(nest, type):
        return map_attributes(function, [field.name for field in dataclasses.fields(nest)], nest, *others)
    return nest


def map_attributes(function: Callable[..., Any], names: list[str], *objects: Any) -> Any:
    """A copy of the first object, even a frozen one, with `function` applied to these attributes of all."""
    result = copy.copy(objects[0])
    for name in names:
        object.__setattr__(result, name, function(*(getattr(each, name) for each in objects)))
    return result
