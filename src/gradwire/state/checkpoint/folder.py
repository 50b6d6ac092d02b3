"""A folder of checkpoints: what is in it, adding one safely, and pruning. Rank 0 is in charge of it.

A save makes a subfolder with a random suffix, so no two writers ever touch the same file. In it go a marker,
the data, and last the manifest; then the marker is removed. So a subfolder is

- complete, if it has a manifest;
- unfinished, if it has only the marker: a save that was cut short, and that nothing relies on;
- damaged, if it has neither.

Another job shows as a complete checkpoint that we have neither loaded past nor written. We look for one again
after writing our manifest, and before deleting anything. Of two racing jobs, the later to write its manifest
must see the other's, so at most one goes on to prune. This needs no locks and no conditional writes.

An incremental checkpoint needs files of its bases. These are kept whole for as long as it is, so that a
damaged link leaves the checkpoints before it to fall back on.
"""

from __future__ import annotations

import logging
import secrets
from collections import Counter, defaultdict
from contextlib import suppress
from dataclasses import dataclass, field
from math import inf
from pathlib import Path
from typing import Any, NamedTuple

from gradwire.errors import Error, UsageError
from gradwire.job import sagemaker
from gradwire.runtime.context import context
from gradwire.state.checkpoint.manifest import (
    CHECKPOINT_NAME,
    CHECKPOINT_PREFIX,
    DATA_FILE,
    MANIFEST,
    UNFINISHED,
    Manifest,
)
from gradwire.storage import DamagedError, ExistsError, StorageError
from gradwire.storage.location import Location

_MAX_VISITS = 8
_MAX_CHAIN = 16  # checkpoints, with the whole one that they start from

logger = logging.getLogger("gradwire")


class Checkpoint(NamedTuple):
    number: int
    name: str
    sizes: dict[str, int]  # of the files that are ours

    @property
    def is_complete(self) -> bool:
        return MANIFEST in self.sizes

    @property
    def is_unfinished(self) -> bool:
        return UNFINISHED in self.sizes and not self.is_complete


@dataclass
class Seen:
    """The checkpoints of one folder that a State has written or found there when it loaded."""

    names: set[str] = field(default_factory=set)
    damaged: set[str] = field(default_factory=set)


class _LatestSeen(dict[str, Seen]):
    """By URL, for any State of this process."""


class Visit(NamedTuple):
    """A State's latest save to a place, or load from it."""

    url: str
    client: Any
    is_save: bool
    has_checkpoint: bool
    keep: int | None
    steps: tuple[int, int]  # calls of `state.commit()` so far, and of an optimizer's `step()`
    saves: int = 0  # to this place so far, which `History` counts
    incremental: bool = False


class History:
    """What one State knows. For a folder that is new to it, it starts from what its process knows."""

    def __init__(self) -> None:
        self._seen_by_url: dict[str, Seen] = {}
        self.visits: list[Visit] = []  # latest last
        # The loads from folders before the first save, in order. The same command would make them again.
        self._openings: list[Visit] = []

    def visit(self, visit: Visit) -> None:
        if visit.is_save:
            visit = visit._replace(saves=self._last_save(visit).saves + 1)
        elif not any(old.is_save for old in self.visits) and not _names_one_checkpoint(visit.url):
            self._openings = [*self._openings[-_MAX_VISITS:], visit]
        others = [old for old in self.visits if (old.url, old.is_save) != (visit.url, visit.is_save)]
        self.visits = [*others[-_MAX_VISITS:], visit]

    def place_to_resume_from(self) -> Visit | None:
        """Where a checkpoint belongs that the script did not ask for: where the same command would find it.

        Of several loads, that is the last that found something, or one that found nothing, as the first of
        `load(run) or load(base)`. A script that has not loaded has only its saves to go by. Where that leaves
        a choice, the folder with the most saves is the likeliest, and nothing is pruned on such a guess.
        """
        found = [visit for visit in self._openings if visit.has_checkpoint]
        places = [visit for visit in self._openings if not visit.has_checkpoint] + found[-1:]
        saves = [visit for visit in reversed(self.visits) if visit.is_save]
        places = list(map(self._last_save, places)) or saves
        place = max(
            places, key=lambda visit: (visit.saves, visit.saves and (visit.keep or inf)), default=None
        )
        return place._replace(keep=None) if place and len({visit.url for visit in places}) > 1 else place

    def resumes_from(self, url: str) -> bool:
        """Whether the script is known to read this folder for its latest state, and not for a chosen one."""
        return (
            bool(self._openings) and (place := self.place_to_resume_from()) is not None and place.url == url
        )

    def places_to_return_to(self) -> list[Visit]:
        """Likeliest to have the latest checkpoint first. A new worker was not there for the job's saves."""
        known = [visit for visit in reversed(self.visits) if visit.has_checkpoint]
        if any(visit.is_save for visit in known):
            return known
        return [visit for visit in self._openings if not visit.has_checkpoint] + known

    def summary(self) -> tuple[dict[str, Seen], list[Visit], list[Visit]]:
        """For `adopt` on other workers. Clients cannot be sent."""
        return self._seen_by_url, _with_clients(self.visits, {}), _with_clients(self._openings, {})

    def adopt(self, summary: tuple[dict[str, Seen], list[Visit], list[Visit]]) -> None:
        """After a recovery, any worker may be rank 0, and all must return to the same checkpoint."""
        clients = {visit.url: visit.client for visit in self._openings + self.visits}
        self._seen_by_url, visits, openings = summary
        self.visits, self._openings = _with_clients(visits, clients), _with_clients(openings, clients)
        context.part(_LatestSeen).update(self._seen_by_url)

    def folder(self, place: Location) -> CheckpointFolder:
        if place.url not in self._seen_by_url:
            known = context.part(_LatestSeen).get(place.url, Seen())
            self._seen_by_url[place.url] = Seen(set(known.names), set(known.damaged))
        return CheckpointFolder(place, self._seen_by_url[place.url])

    def _last_save(self, visit: Visit) -> Visit:
        """To the same place, or else the visit itself."""
        return next((old for old in self.visits if old.is_save and old.url == visit.url), visit)


def _with_clients(visits: list[Visit], clients: dict[str, Any]) -> list[Visit]:
    return [visit._replace(client=clients.get(visit.url)) for visit in visits]


def _names_one_checkpoint(url: str) -> bool:
    return CHECKPOINT_NAME.fullmatch(url.rpartition("/")[2]) is not None


class CheckpointFolder:
    def __init__(self, place: Location, seen: Seen) -> None:
        self.place = place
        self._seen = seen
        self._is_scattered = False  # other hosts' files are not to be seen here

    def scan(self) -> list[Checkpoint]:
        """Newest first."""
        sizes: defaultdict[str, dict[str, int]] = defaultdict(dict)
        for entry in self.place.walk(CHECKPOINT_PREFIX):
            folder, _, name = entry.name.partition("/")
            if name in (MANIFEST, UNFINISHED) or DATA_FILE.fullmatch(name):
                sizes[folder][name] = entry.size
        if not sizes and self.place.stat():
            raise UsageError(f"{self.place} is a file: checkpoints need a folder")
        matches = filter(None, map(CHECKPOINT_NAME.fullmatch, sizes))
        return sorted(
            (Checkpoint(int(match[1]), match[0], sizes[match[0]]) for match in matches), reverse=True
        )

    def acknowledge(self, names: set[str], damaged: set[str]) -> None:
        """Record that this job continues from these checkpoints, and may prune them."""
        self._seen.names, self._seen.damaged = names, (self._seen.damaged | damaged) & names
        context.part(_LatestSeen)[self.place.url] = self._seen

    def note_begun(self, name: str) -> None:
        """Record that rank 0 has begun this checkpoint."""
        self.acknowledge({name, *self._seen.names}, set())

    def begin(self) -> str:
        """Make the next checkpoint's folder, and return its name."""
        checkpoints = self._scan_as_only_writer()
        for checkpoint in checkpoints:
            if checkpoint.is_unfinished:  # now, because its bytes may be what fills the disk
                self._prune(checkpoint)
        number = max((other.number for other in checkpoints if not other.is_unfinished), default=0) + 1
        name = f"{CHECKPOINT_PREFIX}{number:08}-{secrets.token_hex(4)}"
        (self.place / name / UNFINISHED).touch()
        self.acknowledge({name, *(other.name for other in checkpoints if not other.is_unfinished)}, set())
        return name

    def base(self) -> tuple[str, Manifest] | None:
        """The newest checkpoint, if the next may build on it.

        A chain ends when it is long, or when its increments outweigh its start. That bounds the time of a
        load, the space that `keep` cannot free, and what one damaged file can take with it.
        """
        checkpoints = self.scan()
        newest = next((checkpoint.name for checkpoint in checkpoints if checkpoint.is_complete), None)
        if newest is None:
            return None
        try:
            manifest = Manifest.read(self.place / newest)
        except DamagedError:
            return None
        chain, sizes = (newest, *manifest.bases), _sizes_by_path(checkpoints)
        bytes_by_link: Counter[str] = Counter()
        for file in (file for store in manifest.stores for file in store["shards"]):
            bytes_by_link[_path(newest, file).partition("/")[0]] += manifest.files[file].size
        if len(chain) >= _MAX_CHAIN or bytes_by_link.total() > 2 * bytes_by_link[chain[-1]]:
            return None
        is_whole = self._looks_whole(newest, manifest, sizes, _is_merged_on_restart(self.place))
        return (newest, manifest) if is_whole else None

    def publish(self, name: str, manifest: Manifest) -> None:
        sizes = _sizes_by_path(self._scan_as_only_writer())
        for file, digest in manifest.files.items():
            if sizes.get(path := _path(name, file)) != digest.size and not self._is_scattered:
                if not _is_merged_on_restart(self.place):
                    raise StorageError(
                        f"worker 0 cannot find {self.place / path} as it was written: "
                        "checkpoints need a folder that all hosts share, or an s3:// URL"
                    )
                self._is_scattered = True
        manifest.write(self.place / name)
        self._scan_as_only_writer()

    def tidy(self, published: str, keep: int | None) -> list[str] | None:
        """Prune. If other hosts have copies of their own to prune, return the names that they are to keep.

        Damaged checkpoints do not count as kept, and stay until they are older than all that do.
        """
        with suppress(StorageError):  # beside a manifest, the marker means nothing
            (self.place / published / UNFINISHED).delete()
        for checkpoint in self._outdated(published, keep) if keep is not None else ():
            self._prune(checkpoint)
        return [checkpoint.name for checkpoint in self.scan()] if self._is_scattered else None

    def prune_to(self, kept: list[str]) -> None:
        """On another host than rank 0's: prune as `tidy` did. It happens before the next save begins."""
        for checkpoint in self.scan() if _is_merged_on_restart(self.place) else ():
            if checkpoint.name not in kept:
                self._prune(checkpoint)

    def abandon(self, name: str) -> ExistsError | None:
        """Free the space of a failed save, and say if another job is the cause.

        The marker stays, in case a writer that we lost touch with still adds a file.
        """
        with suppress(Error):
            checkpoints = self.scan()
            sizes = next((found.sizes for found in checkpoints if found.name == name), {})
            (self.place / name / MANIFEST).delete()
            (self.place / name).delete_files(sizes.keys() - {UNFINISHED})
            if UNFINISHED not in sizes and checkpoints:
                return self._intrusion(next((c.name for c in checkpoints if c.name != name), name))
        return None

    def _scan_as_only_writer(self) -> list[Checkpoint]:
        checkpoints = self.scan()
        for checkpoint in checkpoints:
            if checkpoint.is_complete and checkpoint.name not in self._seen.names:
                raise self._intrusion(checkpoint.name)
        return checkpoints

    def _intrusion(self, name: str) -> ExistsError:
        return ExistsError(
            f"another job or State wrote {self.place / name}, which this one has not loaded. To continue "
            "that run, stop it and call state.load() first, or gw.State().load() for a folder that you only "
            "save to; otherwise give each run a folder of its own"
        )

    def _outdated(self, published: str, keep: int) -> list[Checkpoint]:
        """Newest first, so that a kill while they are pruned leaves none without its bases."""
        checkpoints = self.scan()
        sizes, kept, outdated = _sizes_by_path(checkpoints), 1, []
        needed: set[str] = set()
        for checkpoint in checkpoints:
            name = checkpoint.name
            if name not in self._seen.names:
                continue
            if name != published and kept >= keep:
                outdated.append(checkpoint)
                continue
            try:
                manifest = Manifest.read(self.place / name)
            except Error as error:
                if isinstance(error, DamagedError) and name != published:
                    continue
                logger.warning("gradwire: no old checkpoint was deleted, since one may be needed: %s", error)
                return []
            needed.update(manifest.bases)
            kept += name != published and self._looks_whole(name, manifest, sizes, self._is_scattered)
        return [checkpoint for checkpoint in outdated if checkpoint.name not in needed]

    def _looks_whole(self, name: str, manifest: Manifest, sizes: dict[str, int], is_scattered: bool) -> bool:
        expected = {_path(name, file): digest.size for file, digest in manifest.files.items()}
        visible = expected.keys() & sizes if is_scattered else expected
        return name not in self._seen.damaged and all(sizes.get(path) == expected[path] for path in visible)

    def _prune(self, checkpoint: Checkpoint) -> None:
        folder = self.place / checkpoint.name
        labels = checkpoint.sizes.keys() & {MANIFEST, UNFINISHED}
        try:
            if not checkpoint.is_complete:
                folder.discard_unpublished()
            folder.delete_files(checkpoint.sizes.keys() - labels)
            folder.delete_files(labels)  # last, so that a kill cannot make an unfinished save look damaged
        except StorageError as error:
            logger.warning("gradwire: an old checkpoint was not deleted: %s", error)


def _path(checkpoint: str, file: str) -> str:
    """From the folder, for a file in that checkpoint's manifest."""
    return file if "/" in file else f"{checkpoint}/{file}"


def _sizes_by_path(checkpoints: list[Checkpoint]) -> dict[str, int]:
    return {_path(each.name, file): size for each in checkpoints for file, size in each.sizes.items()}


def _is_merged_on_restart(place: Location) -> bool:
    """SageMaker gives each host a checkpoint folder of its own, and restores all hosts' files to each."""
    try:
        return Path(place.url).is_relative_to(sagemaker.read_environment().checkpoint_dir.resolve())
    except UsageError:
        return False
