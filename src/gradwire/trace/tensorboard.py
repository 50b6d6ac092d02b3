"""Copies a worker's records into an event file for TensorBoard."""

import os
import time
from importlib.util import find_spec
from pathlib import Path

from gradwire.errors import UsageError
from gradwire.trace.records import Records

MAX_BYTES = 64 << 20


def require_tensorboard() -> None:
    if find_spec("tensorboard") is None:
        raise UsageError(
            "GRADWIRE_TENSORBOARD needs an extra: "
            'run `pip install ".[tensorboard]"` in your clone of gradwire'
        )


class EventFile:
    """For one thread. Every method may raise `OSError`, as `append` does once the file is full."""

    def __init__(self, folder: Path) -> None:
        from tensorboard.compat.proto.event_pb2 import Event
        from tensorboard.summary.writer.record_writer import RecordWriter

        self._new_event, self._new_writer = Event, RecordWriter
        folder.mkdir(parents=True, exist_ok=True)
        self._path = folder / f"events.out.tfevents.{int(time.time())}.{os.getpid()}"
        with self._path.open("ab") as file:
            RecordWriter(file).write(
                Event(wall_time=time.time(), file_version="brain.Event:2").SerializeToString()
            )

    def append(self, records: Records) -> None:
        scalars = [(name, at, value) for name, points in records.metrics.items() for at, value, _ in points]
        for window in records.windows:
            for phase, seconds in window.seconds.items():
                scalars.append((f"ms per step/{phase}", window.step, 1e3 * seconds / window.steps))
            if duration_s := window.duration_s:
                scalars.append(("throughput/steps per second", window.step, window.steps / duration_s))
                if window.samples:
                    scalars.append(
                        ("throughput/samples per second", window.step, window.samples / duration_s)
                    )
        with self._path.open("ab") as file:
            if file.tell() > MAX_BYTES:
                raise OSError(f"it has reached its limit of {MAX_BYTES >> 20} MB")
            writer, now = self._new_writer(file), time.time()
            for name, step, value in scalars:
                event = self._new_event(wall_time=now, step=step)
                event.summary.value.add(tag=name.encode(errors="replace").decode(), simple_value=value)
                writer.write(event.SerializeToString())
