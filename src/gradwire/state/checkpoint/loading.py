"""One load, on every worker: read and verify everything first, and only then change anything."""

from __future__ import annotations

import json
import logging
from collections import Counter, defaultdict
from collections.abc import Callable, Iterator, MutableMapping
from contextlib import nullcontext
from functools import partial
from typing import Any

import torch

from gradwire.collectives import world
from gradwire.errors import UsageError
from gradwire.state import gradients, parts
from gradwire.state.checkpoint import agreement, background, codec, manifest, warm_start
from gradwire.state.checkpoint.folder import CheckpointFolder, History
from gradwire.state.checkpoint.manifest import CHECKPOINT_NAME
from gradwire.state.checkpoint.slices import Entry, SavedPart
from gradwire.storage import DamagedError, tensor_file, tensors
from gradwire.storage.location import Location
from gradwire.storage.progress import ProgressBar
from gradwire.storage.tasks import parallel_map
from gradwire.storage.urls import Url, locate

_OPERATION = "state.load"
_PARALLEL_FILES = 4
_MAX_LISTINGS = 5

logger = logging.getLogger("gradwire")


def load(
    named_parts: MutableMapping[str, Any], history: History, url: Url, client: Any, *, strict: bool = True
) -> bool:
    background.wait()
    live = parts.Parts(named_parts, with_stores=not world.current().is_newcomer)

    def prepare() -> Any:
        live.settle()
        return agreement.folder_of(locate(url, client).absolute()), list(live.stores.values())

    folders, stores = zip(*_together(prepare), strict=True)
    agreement.require_one_folder(list(folders))
    agreement.require_same("list of stores", list(stores))
    background.buffer().release()  # so that the two never add up to more than one copy

    place = locate(url, client).absolute()
    parent = (
        locate(place.url.rpartition("/")[0] or "/", client) if CHECKPOINT_NAME.fullmatch(place.name) else None
    )
    folder = history.folder(parent or place)
    present: set[str] = set()
    damage: dict[str, str] = {}
    for checkpoint in _candidates(place, folder, present):
        attempt = _Load(live, checkpoint, strict)
        try:
            saved_keys = _together(attempt.read)[0]
            if not strict:
                _together(partial(attempt.salvage, saved_keys))
        except DamagedError as error:
            damage[checkpoint.name] = str(error)
            continue
        if damage and world.rank() == 0:
            for reason in damage.values():
                logger.warning("gradwire: %s. Resuming from %s instead.", reason, checkpoint.name)
        _on_rank_0(attempt.restore_shards)
        _together(attempt.restore)
        if attempt.omissions and not world.current().is_newcomer and world.rank() == 0:
            logger.warning(
                "gradwire: the warm start from %s skipped:\n  %s", checkpoint, "\n  ".join(attempt.omissions)
            )
        folder.acknowledge(present, set(damage))
        return True
    if place.name in damage:  # the script named it, so starting afresh is no remedy
        if parent is not None and place.name not in present:
            there = f"The newest there is {max(present)}" if present else "It holds no checkpoint"
            raise DamagedError(f"there is no {place.name} in {parent}. {there}")
        raise DamagedError(f"{damage[place.name]}. Restore it, or load another checkpoint")
    if damage:
        raise DamagedError(
            f"no checkpoint in {place} is intact. Restore one, or delete them to start afresh.\n"
            + "\n".join(damage.values())
        )
    return False


def _together(action: Callable[[], Any]) -> list[Any]:
    """A worker that joins a running job loads by itself, and leaves the job's stores as they are."""
    return [action()] if world.current().is_newcomer else agreement.together(_OPERATION, action)


def _on_rank_0(action: Callable[[], Any]) -> Any:
    return _together(action if world.current().is_newcomer or world.rank() == 0 else lambda: None)[0]


def _candidates(place: Location, folder: CheckpointFolder, present: set[str]) -> Iterator[Location]:
    """The checkpoints to try, newest first. All that are seen are added to `present`.

    A running job may prune what a reader has listed, so running out leads to another look.
    """

    def look() -> Any:
        names = [found.name for found in folder.scan() if not found.is_unfinished]
        is_one = folder.place is not place or (not names and (place / manifest.record_name(0)).stat())
        return names, bool(is_one)

    for _ in range(_MAX_LISTINGS):
        names, is_one_checkpoint = _on_rank_0(look)
        fresh = [name for name in names if name not in present]
        present.update(names)
        if is_one_checkpoint:
            yield place
        if is_one_checkpoint or not fresh:
            return
        yield from (place / name for name in fresh)


class _Load:
    def __init__(self, live: parts.Parts, checkpoint: Location, strict: bool) -> None:
        self.omissions: list[str] = []
        self._strict = strict
        self._parts = live
        self._checkpoint = checkpoint
        self._rank = world.current().settings.rank  # a spare's is made up, but the commit replaces all this
        self._records: dict[int, dict[str, Any]] = {}

    def read(self) -> list[Any]:
        """A strict load is also checked. For `salvage`, rank 0 gives what each store's shards saved."""
        self._manifest = manifest.Manifest.read(self._checkpoint)
        is_new = self._rank >= self._manifest.workers
        record = self._own_record = self._record(0 if is_new else self._rank)
        # Each store that was saved, by its name among the parts now, and its number then.
        self._stores = {
            parts.store_name(index): (store, saved_index)
            for index, (store, paths) in enumerate(self._parts.stores.items())
            if (saved_index := self._saved_index(paths)) is not None
        }
        self._shards = {
            store: self._manifest.shard_files(self._checkpoint, index)
            for store, index in self._stores.values()
        }
        # A new rank keeps its own random state: a copy of rank 0's would repeat that rank's dropout.
        wanted = {*self._parts.named, *(() if is_new else [manifest.RANDOM_STATE])}
        saved = {
            name: SavedPart(self._parts, name, entry, partial(self._everyones, name))
            for name, entry in record.items()
            if name in wanted or entry["kind"] == parts.VALUE
        }
        for name, (_, saved_index) in self._stores.items():
            saved_name = parts.store_name(saved_index)
            saved[name] = SavedPart(
                self._parts, name, record[saved_name], partial(self._everyones, saved_name)
            )
        waiting = self._waiting_gradients(record.get(gradients.NAME))
        take = self._read_tensors([entry for part in saved.values() for entry in part.entries] + waiting)
        self._waiting = [codec.decode(entry["state"], partial(take, entry)) for entry in waiting]
        self._captured = {name: part.decode(take) for name, part in saved.items()}
        if not self._strict:
            return [store.verify_shards(files) for store, files in self._shards.items() if self._rank == 0]
        self._parts.check_fit(self._captured, self._checkpoint.url)
        for name, (store, _) in self._stores.items():
            store.match_saved(self._captured[name].state)
        self._check_shards()
        return []

    def salvage(self, saved_keys: list[Any]) -> None:
        """Cuts what was read down to what fits, and lists the rest in `omissions`."""
        omissions = self.omissions
        omissions += warm_start.salvage_parts(self._parts, self._captured)
        for (name, (store, _)), keys in zip(self._stores.items(), saved_keys, strict=True):
            saved = self._captured.pop(name)
            state, theirs = store.salvage(saved.state, keys)
            if state is not None:
                self._captured[name] = saved._replace(state=state)
            omissions += theirs
        omissions += warm_start.unpaired_stores(
            list(self._parts.stores.values()), [saved["names"] for saved in self._manifest.stores]
        )
        if omissions and self._waiting:
            self._waiting = []
            omissions.append("the gradients that waited for a step")
        omissions += [
            f"{name}: was saved, but is not in the State"
            for name, entry in self._own_record.items()
            if name.isidentifier() and name not in self._parts.named and entry["kind"] != parts.VALUE
        ]
        self._check_shards()

    def _check_shards(self) -> None:
        for store, files in self._shards.items() if self._rank == 0 else ():
            store.check_shards(files)

    def restore_shards(self) -> None:
        for store, files in self._shards.items():
            store.load_shards(files)

    def restore(self) -> None:
        resized = world.size() != self._manifest.workers
        self._parts.restore(self._captured, resized=resized)
        if self._waiting:
            self._gradients.restore(self._waiting[0], self._waiting[1:])
        self._parts.restore_stores(self._captured, resized=resized)
        # Last, because restoring a part may draw random numbers.
        if random_state := self._captured.get(manifest.RANDOM_STATE):
            parts.restore_random(random_state)

    def _record(self, rank: int) -> dict[str, Any]:
        if rank not in self._records:
            name = manifest.record_name(rank)
            content = tensor_file.read_whole(self._checkpoint / name, self._manifest.files[name])
            self._records[rank] = json.loads(content)["parts"]
        return self._records[rank]

    def _saved_index(self, names: list[str]) -> int | None:
        for index, saved in enumerate(self._manifest.stores):
            if set(saved["names"]) & set(names):
                return index
        if not self._strict:
            return None
        raise UsageError(
            f"{self._checkpoint} holds no KVStore contents for {names[0].rpartition(':')[0]!r}: "
            "give the part the name that it had when saved, or pass strict=False to start it afresh"
        )

    def _waiting_gradients(self, own: Entry | None) -> list[Entry]:
        """This worker's entry, and then everyone's if they must be dealt out afresh."""
        if own is None:
            return []
        self._gradients = gradients.Gradients(self._parts, with_plain_optimizers=True)
        if not self._gradients.can_take(own["state"]):
            if self._rank == 0 and any(name.partition(":")[0] in self._parts.named for name in own["state"]):
                logger.warning(
                    "gradwire: %s holds gradients that waited for a step. They are dropped, since this State "
                    "does not have the same optimizers and tables.",
                    self._checkpoint,
                )
            return []
        if world.size() == self._manifest.workers and self._gradients.are_sliced_as(own["state"]):
            return [own]
        return [own, *self._everyones(gradients.NAME)]

    def _everyones(self, name: str) -> list[Entry]:
        records = parallel_map(self._record, range(self._manifest.workers), _PARALLEL_FILES)
        return [record[name] for record in records if name in record]

    def _read_tensors(self, entries: list[Entry]) -> Callable[[Entry, str], torch.Tensor]:
        """Gives a function that hands each over. Entries of several workers may name the same one."""
        uses = Counter(
            (entry["files"][key], key)
            for entry in entries
            for key in codec.tensor_keys([entry["state"], entry["versions"]])
        )
        keys_by_file = defaultdict(set)
        for file, key in uses:
            keys_by_file[file].add(key)
        digests = {file: self._manifest.files[file] for file in keys_by_file}

        def read_file(file: str) -> dict[str, torch.Tensor]:
            return tensors.read(self._checkpoint / file, digests[file], keys_by_file[file], progress)

        total = sum(digest.size for digest in digests.values())
        with ProgressBar(self._checkpoint.name, total) if self._rank == 0 else nullcontext() as progress:
            loaded = dict(zip(digests, parallel_map(read_file, list(digests), _PARALLEL_FILES), strict=True))

        def take(entry: Entry, key: str) -> torch.Tensor:
            file = entry["files"][key]
            uses[file, key] -= 1
            return loaded[file][key].clone() if uses[file, key] else loaded[file].pop(key)

        return take
