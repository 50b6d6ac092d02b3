"""Optimizer states as one safetensors file, whole for each key, however the keys are divided."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from gradwire.errors import UsageError
from gradwire.kv import protocol
from gradwire.kv.client.client import Client
from gradwire.kv.optimizers import UpdateSchedule
from gradwire.kv.placement import Key, KeyPlacement
from gradwire.kv.rule import STATE_COUNTS, state_width
from gradwire.kv.table import contents
from gradwire.kv.table.files import decode_metadata, encode_metadata
from gradwire.storage.shards import read_arrays, write_shard

FORMAT = "gradwire-kv-optimizer-states"
VERSION = 1


def save(
    url: str, holders: Mapping[Key, Client], schedules: Mapping[str, UpdateSchedule], *, options: bool
) -> None:
    entries, arrays = [], {}
    for i, (key, client) in enumerate(holders.items()):
        placement = client.placements[key]
        described = [client.ask(shard, "describe", key) for shard in placement.shards]
        _, kernel, steps = max(described, key=lambda description: description[2])
        entries.append(contents.identify(placement.spec) | {"kernel": kernel, "steps": steps})
        if STATE_COUNTS.get(kernel, 0):
            ids, states = read_rows(client, key, kernel)
            arrays.update({f"{i}.state{k}": state for k, state in enumerate(states)})
            if placement.spec.max_bytes:
                arrays[f"{i}.ids"] = ids
    saved: dict[str, Any] = {
        name: schedule.state() | ({} if options else {"options": {}}) for name, schedule in schedules.items()
    }
    write_shard(url, arrays, encode_metadata(FORMAT, VERSION, entries=entries, optimizers=saved))


def read_rows(client: Client, key: Key, kernel: str | None) -> tuple[np.ndarray, list[np.ndarray]]:
    """A key's ids in ascending order and, given its kernel, its state arrays in the same order."""
    placement = client.placements[key]
    state_arrays, width = STATE_COUNTS[kernel] if kernel else 0, state_width(kernel, placement.width)
    counts = [client.ask(shard, "describe", key)[0] for shard in placement.shards]
    ids = np.empty(sum(counts), np.int64)
    states = [np.empty((len(ids), width), placement.dtype) for _ in range(state_arrays)]
    start = 0
    for shard, count in zip(placement.shards, counts, strict=True):
        for rows in chunks(placement, count):
            outputs = [array[start:][rows] for array in (ids, *states)]
            client.ask(shard, "read_states", key, rows.start, outputs=outputs)
        start += count
    if placement.is_dealt or placement.spec.max_bytes:
        order = np.argsort(ids)
        return ids[order], [states.pop(0)[order] for _ in range(state_arrays)]
    return ids, states


def load(url: str, holders: Mapping[Key, Client], schedules: Mapping[str, UpdateSchedule]) -> None:
    """Every worker may call this. No round completes until the last has, and all write the same."""
    metadata, arrays = read_arrays(url)
    header = decode_metadata(metadata, url, FORMAT, VERSION)
    entries, saved = header["entries"], header["optimizers"]
    if set(saved) != set(schedules):
        raise UsageError(
            f"{url} holds the optimizers {sorted(saved)}, but there are {sorted(schedules)} here"
        )
    for name, schedule in schedules.items():
        schedule.check(saved[name])
    for entry in entries:
        client = holders.get(entry["key"])
        contents.require_fit(entry, client.placements[entry["key"]].spec if client else None)
    for i, entry in enumerate(entries):
        key = entry["key"]
        if holders[key].is_detached:  # a newcomer must not take the running job's state back
            continue
        holders[key].reset_states([(key, entry["kernel"], entry["steps"])])
        if states := [arrays[f"{i}.state{k}"] for k in range(STATE_COUNTS.get(entry["kernel"], 0))]:
            write_rows(holders[key], "write_states", key, arrays.get(f"{i}.ids"), states)
    for name, schedule in schedules.items():
        schedule.load(saved[name])


def write_rows(
    client: Client, operation: str, key: Key, ids: np.ndarray | None, arrays: list[np.ndarray]
) -> None:
    """Gives each shard its ids, and their rows of every array. With no ids, the rows count from 0."""
    placement = client.placements[key]
    for rows in chunks(placement, len(arrays[0] if ids is None else ids)):
        chunk_ids = np.arange(rows.start, rows.stop) if ids is None else ids[rows]
        for shard, own in zip(placement.shards, placement.positions(chunk_ids), strict=True):
            client.ask(
                shard, operation, key, inputs=[chunk_ids[own], *(array[rows][own] for array in arrays)]
            )


def chunks(placement: KeyPlacement, count: int) -> Iterator[slice]:
    step = max(protocol.BATCH_BYTES // (8 + 3 * placement.width * placement.dtype.itemsize), 1)
    return (slice(first, min(first + step, count)) for first in range(0, count, step))
