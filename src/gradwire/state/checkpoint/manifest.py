"""The names of a checkpoint's files, and the manifest that makes them a checkpoint."""

from __future__ import annotations

import json
import re
from datetime import datetime, timezone
from typing import Any, NamedTuple

from gradwire._version import __version__
from gradwire.errors import UsageError
from gradwire.storage import DamagedError, MissingKeyError
from gradwire.storage.location import Location
from gradwire.storage.shards import ShardFile
from gradwire.storage.tensor_file import Digest, checksum

FORMAT = "gradwire-checkpoint"
# A checkpoint has the lowest version that can express it, so that older releases read all that they can.
FIRST_VERSION = 1
VERSION_WITH_SLICES = 2
VERSION_WITH_BASES = VERSION = 3

MANIFEST = "manifest.json"
UNFINISHED = "unfinished"
CHECKPOINT_PREFIX = "checkpoint-"
CHECKPOINT_NAME = re.compile(CHECKPOINT_PREFIX + r"([0-9]{8,})-[0-9a-f]{8}")
RANDOM_STATE = "random-state"  # stored like a part, under a name that no part can have
DATA_FILE = re.compile(r"[^/.]+\.(worker|shard)-[0-9]+\.safetensors|worker-[0-9]+\.json")


def record_name(rank: int) -> str:
    return f"worker-{rank}.json"


def tensors_name(part: str, rank: int) -> str:
    return f"{part}.worker-{rank}.safetensors"


class Manifest(NamedTuple):
    """An incremental checkpoint also lists files of its `bases`, as "checkpoint-.../store-0.shard-0...".

    Those are the checkpoints before it, newest first and back to a whole one, in the same folder. A store's
    "shards" are newest first too.
    """

    version: int
    workers: int
    files: dict[str, Digest]
    stores: list[dict[str, list[str]]]  # each store's "names" in the State, and its "shards" among the files
    bases: tuple[str, ...] = ()

    def shard_files(self, checkpoint: Location, store_index: int) -> list[ShardFile]:
        folder = checkpoint.url.rpartition("/")[0]
        return [
            ShardFile(f"{folder}/{name}" if "/" in name else (checkpoint / name).url, *self.files[name])
            for name in self.stores[store_index]["shards"]
        ]

    def write(self, folder: Location) -> None:
        fields = {
            "format": FORMAT,
            "version": self.version,
            "created": datetime.now(timezone.utc).isoformat(timespec="seconds"),
            "gradwire": __version__,
            "workers": self.workers,
            **({"bases": self.bases} if self.bases else {}),
            "stores": self.stores,
            "files": {
                name: {"size": size, "xxh128": sum_} for name, (size, sum_) in sorted(self.files.items())
            },
        }
        (folder / MANIFEST).write_bytes(json.dumps(fields | {"xxh128": seal(fields)}, indent=1).encode())

    @classmethod
    def read(cls, folder: Location) -> Manifest:
        """A later version of the format is an error, not damage: an older checkpoint must not stand in."""
        location = folder / MANIFEST
        try:
            fields = json.loads(location.read_bytes())
            intact = fields.pop("xxh128") == seal(fields) and fields["format"] == FORMAT
        except MissingKeyError:
            raise DamagedError(f"{location} is missing") from None
        except (ValueError, KeyError, TypeError, AttributeError, RecursionError):
            intact = False
        if not intact:
            raise DamagedError(f"{location} is damaged: it is no manifest, or differs from its own checksum")
        if fields["version"] not in range(FIRST_VERSION, VERSION + 1):
            raise UsageError(
                f"{location} has version {fields['version']} of the checkpoint format, and gradwire "
                f"{__version__} reads up to version {VERSION}: upgrade gradwire"
            )
        bases = tuple(fields.get("bases", ()))
        paths = [name.rpartition("/") for name in fields["files"]]
        if not all(map(CHECKPOINT_NAME.fullmatch, bases)) or not all(
            DATA_FILE.fullmatch(name) and (not slash or base in bases) for base, slash, name in paths
        ):
            raise DamagedError(f"{location} is damaged: it lists files that a checkpoint cannot have")
        files = {name: Digest(entry["size"], entry["xxh128"]) for name, entry in fields["files"].items()}
        return cls(fields["version"], fields["workers"], files, fields["stores"], bases)


def seal(fields: dict[str, Any]) -> str:
    """The manifest's own checksum. Every version computes it this way, so that any reader can check it."""
    return checksum(json.dumps(fields, sort_keys=True, separators=(",", ":")).encode())
