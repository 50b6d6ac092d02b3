"""Sends gradients to the shards while backward is still running.

A staged gradient is only held there. The step then names it in a push, which carries the rate and the batch
size that nobody knew during backward. A gradient that has changed since it was staged is sent again.
"""

import logging
import threading
import time
from collections.abc import Mapping
from concurrent.futures import Future, wait
from typing import Any, NamedTuple

import torch
from torch import Tensor

from gradwire.kv.store import tensors
from gradwire.kv.store.interface import StoreCall
from gradwire.kv.store.sharded import ShardedStore
from gradwire.runtime import torch_compat
from gradwire.runtime.threads import SerialExecutor
from gradwire.trace.meter import meter

BUCKET_BYTES = 1 << 20
_log = logging.getLogger("gradwire")


class _Ready(NamedTuple):
    gradient: Tensor
    version: int
    passes: int
    computed: Any  # a CUDA event, or None


class EarlyPushes:
    def __init__(self, store: ShardedStore, params: Mapping[int, Tensor]) -> None:
        self._store = store
        self._params = params
        self._sender = SerialExecutor("kv-push")
        self._lock = threading.Lock()  # autograd runs one thread for each device
        self._bucket: dict[int, _Ready] = {}
        self._bucket_bytes = 0
        self._sent: list[tuple[dict[int, _Ready], Future[dict[int, int]]]] = []
        # How many backward passes each gradient had in the last step. Only the last of them is staged.
        self._expected_passes: dict[int, int] = {}
        self._enabled = True

    def on_gradient(self, key: int, passes: int) -> None:
        gradient = self._params[key].grad
        is_last = passes == self._expected_passes.get(key, 1)
        if not (self._enabled and is_last) or gradient is None or gradient.is_sparse:
            return
        computed = torch.cuda.current_stream(gradient.device).record_event() if gradient.is_cuda else None
        with self._lock:
            self._bucket[key] = _Ready(gradient, torch_compat.version(gradient), passes, computed)
            self._bucket_bytes += gradient.nbytes
            if self._bucket_bytes >= BUCKET_BYTES:
                bucket, self._bucket, self._bucket_bytes = self._bucket, {}, 0
                self._sent.append((bucket, self._sender.submit(self._stage, bucket)))

    def collect(self, passes: Mapping[int, int]) -> set[int]:
        """Waits for the sender, and gives the keys whose staged gradient is still the one in `.grad`.

        Call it outside any `StoreCall`, which the sender needs.
        """
        sent, self._sent, self._bucket, self._bucket_bytes = self._sent, [], {}, 0
        self._expected_passes = dict(passes)
        started = time.monotonic()
        fingerprints = [future.result() for _, future in sent]
        meter.waited(started)
        intact = set()
        for (bucket, _), staged_prints in zip(sent, fingerprints, strict=True):
            for key, ready in bucket.items():
                gradient = self._params[key].grad
                if ready.passes != passes[key] or gradient is None:
                    continue
                # Writes through `.data` or NumPy leave the version as it was.
                same = gradient is ready.gradient and torch_compat.version(gradient) == ready.version
                if same and tensors.fingerprint(gradient) == staged_prints[key]:
                    intact.add(key)
                elif self._enabled:
                    self._enabled = False
                    _log.info(
                        "the script edits gradients before the step, so pushes no longer overlap backward"
                    )
        return intact

    def discard(self) -> None:
        """Call it once the store has left its generation, which makes the sender's calls fail at once."""
        sent, self._sent, self._bucket, self._bucket_bytes = self._sent, [], {}, 0
        wait([future for _, future in sent])

    def _stage(self, bucket: Mapping[int, _Ready]) -> dict[int, int]:
        for ready in bucket.values():
            if ready.computed is not None:
                ready.computed.synchronize()
        # Taken before the send, so that an edit which races with it is noticed.
        fingerprints = {key: tensors.fingerprint(ready.gradient) for key, ready in bucket.items()}
        with StoreCall(self._store, "Trainer push"):
            values = {key: self._store.encode(key, [ready.gradient]) for key, ready in bucket.items()}
            self._store.client.stage(dict(values.items()))
        return fingerprints
