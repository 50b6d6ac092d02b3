"""One save, on every worker: capture one step together, then write it, perhaps in the background."""

from __future__ import annotations

import json
from collections.abc import Callable, MutableMapping
from contextlib import nullcontext, suppress
from typing import Any

import torch

from gradwire.collectives import world
from gradwire.collectives.gpu import await_gpu_results
from gradwire.errors import Error, UsageError
from gradwire.job import Role
from gradwire.optim.participant import catch_up_schedulers
from gradwire.state import copies, gradients, parts
from gradwire.state.checkpoint import agreement, background, manifest, writers
from gradwire.state.checkpoint.agreement import Outcome, attempt, failed, together
from gradwire.state.checkpoint.background import Request, Unpublished
from gradwire.state.checkpoint.folder import History, Visit
from gradwire.storage import tensor_file, tensors
from gradwire.storage.progress import ProgressBar
from gradwire.storage.shards import ShardFile
from gradwire.storage.tensor_file import Digest
from gradwire.storage.urls import locate

_OPERATION = "state.save"


def save(
    named_parts: MutableMapping[str, Any],
    history: History,
    request: Request,
    *,
    in_background: bool = False,
    is_stop: bool = False,
) -> None:
    background.wait()
    await_gpu_results()
    saving = _Save(request, in_background)
    name = saving.capture(named_parts, history, is_stop)
    url = locate(request.url, request.client).absolute().url
    history.visit(
        Visit(url, request.client, True, True, request.keep, request.steps, incremental=request.incremental)
    )
    if in_background:
        background.start(saving.finish, Unpublished(name, request._replace(url=url)))
    else:
        saving.finish()


class _Save:
    def __init__(self, request: Request, in_background: bool) -> None:
        current = world.current()
        self._member = current.member
        self._rank, self._workers = current.settings.rank, current.settings.workers
        self._request, self._keep = request, request.keep
        self._in_background = in_background
        self._shard_writes: list[Callable[[], list[ShardFile]]] = []
        self._bases: tuple[str, ...] = ()

    def capture(self, named_parts: MutableMapping[str, Any], history: History, is_stop: bool) -> str:
        """Gives the checkpoint's name. The steps are barriers: nobody pushes between the last three."""
        live = parts.Parts(named_parts, rereads_frozen=True)
        held = gradients.Gradients(live, with_plain_optimizers=is_stop)
        waiting = held if any(together(_OPERATION, lambda: held.are_waiting)) else None
        catch_up_schedulers(named_parts)
        replies = together(_OPERATION, lambda: self._encode(live, waiting, history))
        agreement.require_one_folder([reply["folder"] for reply in replies])
        for what in ("background setting", "list of stores"):
            agreement.require_same(what, [reply[what] for reply in replies])
        reference = writers.Reference(*replies[0]["reference"])
        self._version = max(reply["version"] for reply in replies)

        def compare_and_begin() -> Any:
            differing = writers.differences(reference.fingerprints, self._fingerprints)
            return differing, self._folder.begin() if self._rank == 0 else None

        differences, names = zip(*together(_OPERATION, compare_and_begin), strict=True)
        self._name: str = names[0]
        self._folder.note_begun(self._name)
        self._checkpoint = self._folder.place / self._name
        try:
            slices = [reply["slices"] for reply in replies]
            chosen = writers.choose_writers(self._encoded, reference, list(differences), slices, self._rank)
            together(_OPERATION, lambda: self._hold_still(chosen))
        except Error:
            if self._rank == 0:
                self._await_shards()
                self._folder.abandon(self._name)
            raise
        return self._name

    def _encode(self, live: parts.Parts, waiting: gradients.Gradients | None, history: History) -> Any:
        if self._keep is not None and (type(self._keep) is not int or self._keep < 1):
            raise UsageError(f"keep must be at least 1, or None to keep all; it is {self._keep!r}")
        self._folder = history.folder(locate(self._request.url, self._request.client).absolute())
        live.settle()
        self._stores = live.stores
        captured = live.capture() | {manifest.RANDOM_STATE: parts.capture_random()}
        if waiting is not None:
            captured[gradients.NAME] = waiting.capture()
        self._encoded = {name: writers.Encoded(name, part) for name, part in captured.items()}
        self._fingerprints = writers.fingerprints(self._encoded) if self._workers > 1 else {}
        modules = [name for name, part in captured.items() if part.kind == parts.MODULE]
        return {
            "folder": agreement.folder_of(self._folder.place),
            "background setting": bool(self._in_background),
            "list of stores": list(self._stores.values()),
            "version": max(part.version for part in self._encoded.values()),
            "slices": writers.slice_fingerprints(self._encoded) if self._workers > 1 else {},
            "reference": writers.Reference(self._fingerprints, modules) if self._rank == 0 else None,
        }

    def _hold_still(self, chosen: writers.Writers) -> None:
        """Gather what this worker is to write, in a form that later steps cannot change."""
        self._record = {
            name: part.fields
            | {"files": {key: manifest.tensors_name(name, rank) for key, rank in chosen[name].items()}}
            for name, part in self._encoded.items()
        }
        own = {
            (name, key): tensor
            for name, part in self._encoded.items()
            for key, tensor in part.tensors.items()
            if chosen[name][key] == self._rank
        }
        del self._encoded
        self._tensors_by_file: dict[str, dict[str, torch.Tensor]] = {}
        for (name, key), tensor in (
            copies.snapshot(own, background.buffer()) if self._in_background else own
        ).items():
            self._tensors_by_file.setdefault(manifest.tensors_name(name, self._rank), {})[key] = tensor
        if self._rank == 0:
            self._start_shards()

    def _start_shards(self) -> None:
        files_by_index: dict[int, list[ShardFile]] = {}
        if self._request.incremental and self._stores and (base := self._folder.base()):
            name, saved = base
            self._bases = (name, *saved.bases)
            files_by_index = {
                index: saved.shard_files(self._folder.place / name, index)
                for index in range(len(saved.stores))
            }
        for index, store in enumerate(self._stores):
            prefix, files = (self._checkpoint / parts.store_name(index)).url, files_by_index.get(index, ())
            self._shard_writes.append(store.save_shards(prefix, background=self._in_background, base=files))

    def finish(self) -> None:
        """Write, and return on each worker when rank 0 has published the checkpoint or given it up.

        This may run beside training, so it talks through the coordinator and not through collectives.
        """
        written = attempt(_OPERATION, self._write_files)
        self._tensors_by_file.clear()
        if self._rank != 0:
            self._member.put(self._key("written", self._rank), written.message)
            kept = self._receive(self._key("verdict", self._rank), 0).result(written)
            background.note_published(self._folder.place.url)
            if kept is not None and self._member.settings.local_rank == 0:
                self._folder.prune_to(kept)
            return
        others = range(1, self._workers)
        by_worker = [written, *(self._receive(self._key("written", rank), rank) for rank in others)]
        by_store = self._await_shards()
        failures = (outcome for outcome in by_worker + by_store if outcome.failure)
        verdict = next(failures, None) or attempt(_OPERATION, lambda: self._publish(by_worker, by_store))
        if not verdict.failure:
            verdict = attempt(_OPERATION, lambda: self._folder.tidy(self._name, self._keep))
        elif intrusion := self._folder.abandon(self._name):
            verdict = failed(_OPERATION, intrusion)
        for rank in others:
            self._member.put(self._key("verdict", rank), verdict.message)
        verdict.result(written)
        background.note_published(self._folder.place.url)

    def _key(self, subject: str, rank: int) -> str:
        return f"{self._name}/{subject}/{rank}"

    def _receive(self, key: str, sender: int) -> Outcome:
        try:
            message = self._member.get(key, owner=(Role.WORKER, sender))
        except Error as error:
            return failed(_OPERATION, error)
        with suppress(Error):  # a coordinator that lives in worker 0 may have ended with it
            self._member.delete(key)
        return Outcome(*message)

    def _write_files(self) -> dict[str, Any]:
        total = sum(tensor.nbytes for named in self._tensors_by_file.values() for tensor in named.values())
        quiet = self._in_background or self._rank != 0
        digests = {}
        with nullcontext() if quiet else ProgressBar(self._name, total) as progress:
            for file, named in self._tensors_by_file.items():
                digests[file] = tensors.write(self._checkpoint / file, named, progress)
        text = json.dumps({"parts": self._record}, allow_nan=False, separators=(",", ":")).encode()
        (self._checkpoint / manifest.record_name(self._rank)).write_bytes(text)
        return digests | {manifest.record_name(self._rank): Digest(len(text), tensor_file.checksum(text))}

    def _await_shards(self) -> list[Outcome]:
        return [attempt(_OPERATION, wait) for wait in self._shard_writes]

    def _publish(self, by_worker: list[Outcome], by_store: list[Outcome]) -> None:
        files = {name: Digest(*digest) for outcome in by_worker for name, digest in outcome.value.items()}
        stores = []
        for names, outcome in zip(self._stores.values(), by_store, strict=True):
            shards = {self._listed_name(shard): shard.digest for shard in outcome.value}
            files |= shards
            stores.append({"names": names, "shards": list(shards)})
        bases = self._bases if any("/" in name for name in files) else ()
        version = manifest.VERSION_WITH_BASES if bases else self._version
        self._folder.publish(self._name, manifest.Manifest(version, self._workers, files, stores, bases))

    def _listed_name(self, shard: ShardFile) -> str:
        checkpoint, name = shard.url.split("/")[-2:]
        return name if checkpoint == self._name else f"{checkpoint}/{name}"
