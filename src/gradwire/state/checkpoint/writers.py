"""Which worker writes each tensor.

Workers usually hold the same weights, but need not: batch statistics differ, and so does everything in
asynchronous training. So nothing is assumed. A tensor is written once for all workers whose copy has the same
bits as rank 0's, and once more by each worker whose copy differs.

Workers' slices of DTensors differ by design, but a mesh may have replicas. So a worker whose slices of a part
all equal those of a lower rank, its *twin*, leaves them to that rank.
"""

from __future__ import annotations

from collections.abc import Mapping
from functools import cached_property
from typing import NamedTuple

from gradwire.runtime.participant import SLICE
from gradwire.state import gradients, parts
from gradwire.state.checkpoint import manifest
from gradwire.state.checkpoint.codec import Encoder, Node
from gradwire.storage import tensor_file, tensors

# Large shared tensors are dealt out, to shorten the stall. Few writers keep down the files that a load reads.
_MAX_SHARING_WRITERS = 8
_MIN_DEALT_BYTES = 1 << 20
_KINDS_THAT_ALWAYS_DIFFER = (SLICE, parts.RANDOM)

Fingerprints = dict[str, dict[str, tuple[str, int]]]  # part, then key, to fingerprint and size
Writers = dict[str, dict[str, int]]  # part, then key, to rank


class Encoded:
    """A captured part as JSON, which is a copy, and tensors, which are not."""

    def __init__(self, name: str, captured: parts.Captured) -> None:
        encoder = Encoder(name)
        self.kind = captured.kind
        self.fields: dict[str, Node] = {
            "kind": captured.kind,
            "state": encoder.encode(captured.state, with_layout=captured.kind != parts.MODULE),
            "versions": encoder.encode(captured.versions),
        }
        self.tensors, self.sliced = encoder.tensors, encoder.sliced
        is_recent = encoder.sliced or encoder.has_skipped or captured.kind == gradients.KIND
        self.version = manifest.VERSION_WITH_SLICES if is_recent else manifest.FIRST_VERSION

    @cached_property
    def fingerprints(self) -> dict[str, str]:
        return {key: tensors.fingerprint(tensor) for key, tensor in self.tensors.items()}


class Reference(NamedTuple):
    """What rank 0 announces."""

    fingerprints: Fingerprints
    modules: list[str]


def fingerprints(encoded: Mapping[str, Encoded]) -> Fingerprints:
    """Of what may be shared with rank 0. A worker with slices should not read that rank's for a trifle."""
    return {
        name: {
            key: (part.fingerprints[key], tensor.nbytes)
            for key, tensor in part.tensors.items()
            if not part.sliced or tensor.nbytes >= _MIN_DEALT_BYTES
        }
        for name, part in encoded.items()
        if part.kind not in _KINDS_THAT_ALWAYS_DIFFER
    }


def slice_fingerprints(encoded: Mapping[str, Encoded]) -> dict[str, str]:
    """One for each part that has slices. Twins have the same."""
    return {
        name: tensor_file.checksum(
            repr([(key, part.fingerprints[key]) for key in sorted(part.sliced)]).encode()
        )
        for name, part in encoded.items()
        if part.sliced
    }


def differences(reference: Fingerprints, own: Fingerprints) -> list[tuple[str, str]]:
    """Rank 0's tensors that this worker lacks, or has with other bits."""
    return [
        (name, key)
        for name, theirs in reference.items()
        for key, (fingerprint, _) in theirs.items()
        if own.get(name, {}).get(key, ("",))[0] != fingerprint
    ]


def choose_writers(
    encoded: Mapping[str, Encoded],
    reference: Reference,
    differing: list[list[tuple[str, str]]],
    slices: list[dict[str, str]],
    rank: int,
) -> Writers:
    """For each tensor of this worker, whose file it is in. All workers arrive at the same plan."""
    disputed = {(name, key) for pairs in differing for name, key in pairs}
    loads = [0] * min(len(differing), _MAX_SHARING_WRITERS)
    shared: dict[tuple[str, str], int] = {}
    dealt = []
    for name, entries in reference.fingerprints.items():
        for key, (_, size) in entries.items():
            # A module stays in one file, which anybody can load without gradwire.
            if name in reference.modules or (name, key) in disputed or size < _MIN_DEALT_BYTES:
                shared[name, key] = 0
                loads[0] += size
            else:
                dealt.append((size, name, key))
    for size, name, key in sorted(dealt, reverse=True):
        writer = shared[name, key] = loads.index(min(loads))
        loads[writer] += size
    for name, key in differing[rank]:
        del shared[name, key]
    for name, own in slices[rank].items():
        twin = [theirs.get(name) for theirs in slices].index(own)
        shared = {(name, key): twin for key in encoded[name].sliced} | shared
    return {
        name: {key: shared.get((name, key), rank) for key in part.tensors} for name, part in encoded.items()
    }
