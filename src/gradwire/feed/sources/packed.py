"""Token sequences, packed end to end into rows of one length.

The documents are divided into *segments*: the blocks of files, the shards of `Shards`, or else all of them.
Each segment is packed by itself, so that a row needs the data of just one, and only its last row is padded.
"""

import itertools
import numbers
import struct
from abc import ABC, abstractmethod
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import xxhash
from numpy.typing import NDArray

from gradwire.errors import UsageError
from gradwire.feed.sampling.order import derive
from gradwire.feed.sampling.plan import Task
from gradwire.feed.sampling.seeding import seed_generators
from gradwire.feed.sampling.windows import Windows
from gradwire.feed.sources.base import OrderedDataset, Source, digest
from gradwire.feed.sources.dataset import build_dataset, check_source, fingerprint_of
from gradwire.feed.sources.files.blocks import BlockReader
from gradwire.feed.sources.files.cache import Beat, BlockWriter
from gradwire.feed.sources.files.dataset import FileDataset, Progress
from gradwire.feed.sources.mix import Mix, MixedDataset
from gradwire.feed.sources.shards import ShardedDataset

IGNORED_LABEL = -100  # the default of torch's cross entropy

_COUNTING = -7  # keeps its seeds apart from those of `batch.maker`
_PROBED_DOCUMENTS = 32
_DOCUMENTS_AT_ONCE = 256
_BLOCKS_AHEAD = 8
_CUT = struct.Struct("=4q")
_PACK_EACH = "gw.feed.Packed cannot pack a Mix, whose epochs differ: pack each source, and mix those"


class Packed(Source):
    """A source for `gw.Feed` whose samples are `length` tokens of `source`'s documents, laid end to end.

    A document is a sequence of token ids, or a mapping with `input_ids` and perhaps `labels`. A sample has
    `input_ids`, `position_ids` that start at 0 with each document, and `labels` that are -100 there.
    """

    def __init__(self, source: Any, length: int) -> None:
        check_source(source)
        if isinstance(source, Mix):
            raise UsageError(_PACK_EACH)
        if isinstance(length, bool) or not isinstance(length, numbers.Integral) or length < 1:
            raise UsageError(f"gw.feed.Packed needs a positive integer as length, not {length!r}")
        self._source: Any = source
        self._length: int = int(length)

    def __dataset__(self) -> "PackedDataset":
        documents = build_dataset(self._source)
        if isinstance(documents, MixedDataset):
            raise UsageError(_PACK_EACH)
        kind = _PackedFiles if isinstance(documents, FileDataset) else _PackedInMemory
        return kind(documents, self._length)


class PackedDataset(OrderedDataset, ABC):
    def __init__(self, documents: Any, length: int, segment_firsts: list[int]) -> None:
        self._documents, self._length, self._segment_firsts = documents, length, segment_firsts
        self.is_random = documents.is_random if isinstance(documents, OrderedDataset) else True
        self.parts = [documents]

    @abstractmethod
    def _cuts(self, segments: list[int], rows: list[int]) -> Iterable[Sequence[int]]:
        """Where each row comes from in its segment.

        That is its first document, the number of its documents, the tokens of the first that earlier rows
        hold, and the tokens of all of them together, by which a change in them is noticed.
        """

    def _read(self, segment: int, first: int, count: int) -> list[Any]:
        start = self._segment_firsts[segment] + first
        return [self._documents[index] for index in range(start, start + count)]

    def _lay_out(self, summaries: list[tuple[int, str]], sizes: Sequence[int], window: int) -> None:
        """`summaries` are those of `_summary`, by segment."""
        rows = [count for count, _ in summaries]
        self._windows = Windows(rows, sizes, window)
        self._firsts = np.array([0, *itertools.accumulate(rows)])
        self.fingerprint = digest(fingerprint_of(self._documents), self._length, list(map(tuple, summaries)))

    def __len__(self) -> int:
        return self._windows.size

    def __getitem__(self, index: int) -> dict[str, NDArray[np.int64]]:
        return self.load([index])[0]

    def indices(self, task: Task) -> NDArray[np.int64]:
        return self._windows.indices(task)

    def describe(self, index: int) -> str:
        return f"a packed row of {self._length} tokens"

    def load(self, indices: list[int]) -> list[Any]:
        found = self._firsts.searchsorted(indices, "right") - 1
        segments = found.tolist()
        cuts = self._cuts(segments, (indices - self._firsts[found]).tolist())
        ids, given = zip(*itertools.chain.from_iterable(map(self._pieces, segments, cuts)), strict=True)
        lengths = list(map(len, ids))
        starts = [0, *itertools.accumulate(lengths[:-1])]
        tokens = np.concatenate(ids, dtype=np.int64, casting="unsafe")
        ramp = np.arange(self._length)
        positions = np.concatenate([ramp[:length] for length in lengths])
        labels = tokens.copy()
        for start, own in zip(starts, given, strict=True):
            if own is not None:
                labels[start : start + len(own)] = own
        labels[starts] = IGNORED_LABEL  # nothing in the row comes before it to predict it from
        columns = (each.reshape(-1, self._length) for each in (tokens, positions, labels))
        return [{"input_ids": a, "position_ids": b, "labels": c} for a, b, c in zip(*columns, strict=True)]

    def _pieces(self, segment: int, cut: Sequence[int]) -> list[tuple[Any, Any]]:
        """The ids and the labels of the parts of documents that fill a row, none empty."""
        first, count, skipped, expected = cut
        pieces, room, found = [], self._length, 0
        for document in self._read(segment, first, count):
            ids, labels = _tokens(document)
            found += len(ids)
            if len(part := ids[skipped : skipped + room]):
                pieces.append((part, None if labels is None else labels[skipped : skipped + room]))
            room, skipped = room - len(part), 0
        if found != expected:
            raise self._changed(segment, f"{count} documents from {self._place(segment, first)} on")
        if room:
            pieces.append((np.zeros(room, np.int64), np.full(room, IGNORED_LABEL)))
        return pieces

    def _count(self, segment: int, beat: Beat = lambda _: None) -> NDArray[np.int64]:
        """Reads all of a segment's documents, and returns the `_cuts` of its rows."""
        seed_generators(derive(_COUNTING, segment))
        size = self._segment_firsts[segment + 1] - self._segment_firsts[segment]
        lengths = np.zeros(size + 1, np.int64)
        for first in range(0, size, _DOCUMENTS_AT_ONCE):
            found = self._tokens_of(segment, first, min(_DOCUMENTS_AT_ONCE, size - first))
            lengths[first + 1 : first + 1 + len(found)] = list(map(len, found))
            beat(0)
        edges = lengths.cumsum()
        starts = np.arange(0, edges[-1], self._length)
        firsts = edges.searchsorted(starts, "right") - 1
        ends = edges.searchsorted(np.minimum(starts + self._length, edges[-1]))
        return np.stack([firsts, ends - firsts, starts - edges[firsts], edges[ends] - edges[firsts]], axis=1)

    def _tokens_of(self, segment: int, first: int, count: int) -> list[Any]:
        try:
            return [_tokens(document)[0] for document in self._read(segment, first, count)]
        except Exception as error:
            if count == 1:
                raise RuntimeError(f"cannot pack {self._place(segment, first)}: {error!r}") from error
        return [ids for offset in range(first, first + count) for ids in self._tokens_of(segment, offset, 1)]

    def _place(self, segment: int, offset: int) -> str:
        index, documents = self._segment_firsts[segment] + offset, self._documents
        return documents.describe(index) if isinstance(documents, OrderedDataset) else f"document {index}"

    def _changed(self, segment: int, which: str) -> Exception:
        return ValueError(
            f"{which} have another length than when they were counted. A document's length must not be "
            "random. If you have changed the data or its transform, start again, and they are counted afresh"
        )


class _PackedInMemory(PackedDataset):
    """Counts at each start, since nothing tells whether the documents are those of the last."""

    def __init__(self, documents: Any, length: int) -> None:
        sizes = documents.lengths if isinstance(documents, ShardedDataset) else [len(documents)]
        super().__init__(documents, length, [0, *itertools.accumulate(sizes)])
        self._tables = [self._count(segment) for segment in range(len(sizes))]
        self._lay_out(list(map(_summary, self._tables)), [1] * len(sizes), 1)  # one shard after the other

    def _cuts(self, segments: list[int], rows: list[int]) -> Iterable[Sequence[int]]:
        return [self._tables[segment][row].tolist() for segment, row in zip(segments, rows, strict=True)]


class _PackedFiles(PackedDataset):
    """Keeps the cuts in the cache, as blocks of their own. It is the `Blocks` of their reader.

    Code has no fingerprint, so a transform is known by what it makes of the first documents. One that differs
    only later on is caught by the lengths in the cuts.
    """

    def __init__(self, documents: FileDataset, length: int) -> None:
        super().__init__(documents, length, documents.firsts)
        self._cache, sizes = documents.cache, documents.blocks.sizes
        self._probe = xxhash.xxh3_128()
        seed_generators(derive(_COUNTING))
        for ids in self._tokens_of(0, 0, min(_PROBED_DOCUMENTS, documents.firsts[1])) if sizes else ():
            self._probe.update(b"%d," % len(ids) + ids.astype(np.int64).tobytes())
        self._summaries = [self._cache.index(self._index_key(segment)) for segment in range(len(sizes))]
        self._count_missing()
        self.counts: Sequence[int] = [rows for rows, _ in self._summaries]
        self._lay_out(self._summaries, sizes, documents.window_bytes)
        self._reader = BlockReader(self._cache, self)

    def indices(self, task: Task) -> NDArray[np.int64]:
        self._documents.fetch_ahead(self._windows, task)
        return super().indices(task)

    def key(self, number: int) -> str:
        return f"cuts-{self._summaries[number][1]}"

    def home(self, number: int) -> None:
        return None

    def fill(self, number: int, beat: Beat) -> None:
        if self._count_and_keep(number, beat) != list(self._summaries[number]):
            raise self._changed(number, f"documents from {self._place(number, 0)} on")

    def _cuts(self, segments: list[int], rows: list[int]) -> Iterable[Sequence[int]]:
        return map(_CUT.unpack, self._reader.gather(segments, rows))

    def _read(self, segment: int, first: int, count: int) -> list[Any]:
        return self._documents.samples(segment, first, count)

    def _changed(self, segment: int, which: str) -> Exception:
        for each in range(len(self._summaries)):
            self._cache.forget_index(self._index_key(each))
        return super()._changed(segment, which)

    def _index_key(self, segment: int) -> str:
        return f"{self._documents.blocks.key(segment)}-{self._length}-{self._probe.hexdigest()}"

    def _count_missing(self) -> None:
        """The processes of a host first take the blocks that no other has, and then wait for the rest."""
        summaries, sizes = self._summaries, self._documents.blocks.sizes
        unread = {str(segment): size for segment, size in enumerate(sizes) if not summaries[segment]}
        with Progress("counting tokens", unread) as progress:
            for wait in (False, True):
                missing = [segment for segment, summary in enumerate(summaries) if not summary]
                for at, segment in enumerate(missing):
                    self._documents.reader.fetch_ahead(missing[at + 1 : at + _BLOCKS_AHEAD])
                    self._count_once(segment, wait)
                    if summaries[segment]:
                        progress.advance_part(str(segment), sizes[segment])

    def _count_once(self, segment: int, wait: bool) -> None:
        key = self._index_key(segment)

        def is_done() -> bool:
            self._summaries[segment] = self._cache.index(key)
            return bool(self._summaries[segment])

        def count(beat: Beat) -> None:
            self._summaries[segment] = self._count_and_keep(segment, beat)
            self._cache.keep_index(key, self._summaries[segment])

        self._cache.once(key, is_done, count, wait)

    def _count_and_keep(self, segment: int, beat: Beat) -> list[Any]:
        cuts = self._count(segment, beat)
        summary = _summary(cuts)
        with BlockWriter(self._cache, f"cuts-{summary[1]}") as writer:
            for row, cut in enumerate(cuts):
                writer.add(cut.tobytes(), row)
        return list(summary)


def _summary(cuts: NDArray[np.int64]) -> tuple[int, str]:
    return len(cuts), xxhash.xxh3_128_hexdigest(cuts.astype("<i8").tobytes())


def _tokens(document: Any) -> tuple[Any, Any]:
    """Its ids, and its labels or None, as arrays."""
    labels = None
    if type(document) is dict or isinstance(document, Mapping):
        if "input_ids" in document:
            document, labels = document["input_ids"], document.get("labels")
        elif len(document) == 1:
            (document,) = document.values()
        else:
            raise TypeError(f"it has no input_ids, only {', '.join(map(str, document))}; add a transform")
    ids = np.asarray(document)
    if ids.ndim != 1 or (ids.dtype.kind not in "iu" and len(ids)):
        raise TypeError(f"a document is one sequence of token ids, not {document!r:.80}; tokenize it first")
    if labels is not None and (labels := np.asarray(labels)).shape != ids.shape:
        raise TypeError(f"it has {len(ids)} input_ids, but labels of the shape {labels.shape}")
    return ids, labels
