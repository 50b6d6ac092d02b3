"""Which saved keys a store can still take after the model has changed. All workers decide alike."""

from collections.abc import Mapping, Sequence

from gradwire.kv.placement import Key, KeySpec
from gradwire.kv.table import contents

Places = Mapping[str, Key]  # the key of the unnamed table at each path in the State


class Pairing:
    """`targets` has the present key for each saved one, or None for one that is not to be loaded.

    A Trainer's keys are only the numbers of its parameters, so they are loaded all or none.
    """

    def __init__(
        self,
        entries: Sequence[contents.Entry],
        specs: Mapping[Key, KeySpec],
        saved_places: Places,
        places: Places,
        trainer_keys: range,
    ) -> None:
        saved = {entry["key"]: entry for entry in entries}
        moved = moved_keys(saved_places, places)
        # Where places are known, the key of an unnamed table says nothing: another may have it by now.
        unnamed = {*saved_places.values(), *places.values()} if saved_places else set()
        sources = {moved.get(key, key): key for key in saved if key in moved or key not in unnamed}
        self.targets: dict[Key, Key | None] = dict.fromkeys(saved)
        self.changed: set[Key] = set()  # present keys that are new, or of another shape
        self.restarts_trainers = bool(trainer_keys) and (
            (trainer_keys.stop in saved and trainer_keys.stop not in specs)
            or not all(
                key in saved and key in specs and _fits(saved[key], specs[key]) for key in trainer_keys
            )
        )
        self.omissions = []
        for key, spec in specs.items():
            entry = saved[sources[key]] if key in sources else None
            if self.restarts_trainers and isinstance(key, int) and key in trainer_keys:
                continue
            if entry is not None and (_fits(entry, spec) or _is_enlarged(entry, spec)):
                self.targets[entry["key"]] = key
            if entry is None or not _fits(entry, spec):
                self.omissions.append(f"{label(key, places)}: {_difference(entry, spec)}")
                self.changed.add(key)
        paired = {source for key, source in sources.items() if key in specs}
        self.omissions += [
            f"{label(key, saved_places)}: was saved, but is not in the store"
            for key in saved
            if key not in paired
        ]


def moved_keys(saved: Places, present: Places) -> dict[Key, Key]:
    """From saved keys to present ones, for the tables that have a place in both."""
    moved: dict[Key, Key] = {}
    for place, key in saved.items():
        if place in present and key not in moved and present[place] not in moved.values():
            moved[key] = present[place]
    return moved


def label(key: Key, places: Places) -> str:
    return next((place for place, own in places.items() if own == key), f"key {key!r}")


def _fits(entry: contents.Entry, spec: KeySpec) -> bool:
    return all(entry[field] == value for field, value in contents.identify(spec).items() if field != "key")


def _is_enlarged(entry: contents.Entry, spec: KeySpec) -> bool:
    shape = tuple(entry["shape"])
    is_longer = len(shape) == len(spec.shape) == 2 and shape[0] < spec.shape[0] and shape[1] == spec.shape[1]
    return is_longer and _fits(entry, spec._replace(shape=shape))


def _difference(entry: contents.Entry | None, spec: KeySpec) -> str:
    if entry is None:
        return "was not saved"
    if _is_enlarged(entry, spec):
        return f"the rows from {entry['shape'][0]} on were not saved"
    if entry["growing"]:
        return f"was saved as a growing table of width {entry['shape'][1]}, and is {spec.describe()}"
    return f"was saved as {entry['dtype']} of shape {tuple(entry['shape'])}, and is {spec.describe()}"
