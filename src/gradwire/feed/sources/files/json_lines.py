"""JSON Lines: one object on each line."""

import codecs
import json
import re
from collections.abc import Iterator, Sequence
from typing import IO

from gradwire.feed.sources.files.dataset import WINDOW_BYTES, Files, FileSource, Transform
from gradwire.feed.sources.files.format import Block, Decode, FileIndex, Record
from gradwire.feed.sources.files.listing import File
from gradwire.feed.sources.files.streams import COMPRESSED_SUFFIX, Found, StreamFormat
from gradwire.storage.errors import DamagedError

_MAX_LINE_BYTES = 1 << 30


class JsonLines(FileSource):
    """A source for `gw.Feed`: each line of `files` is a record, and `transform(record)` makes a sample of it.

    `files` is a folder, a glob or a list, of paths or URLs, plain or compressed. Shuffling mixes
    `window_bytes` of them at a time. See `docs/sources.md`.
    """

    def __init__(
        self, files: Files, *, transform: Transform | None = None, window_bytes: int = WINDOW_BYTES
    ) -> None:
        super().__init__(files, _JsonLinesFormat(), transform, window_bytes)


class _JsonLinesFormat(StreamFormat):
    name = "json-lines"
    suffix = re.compile(rf"(?i)\.(jsonl?|ndjson|jsonlines|jl){COMPRESSED_SUFFIX}$")
    place_unit = "line"

    def records(self, file: File, stream: IO[bytes], block: Block | None) -> Iterator[Found]:
        number, offset = (block.place, block.start) if block else (1, 0)
        while line := stream.readline(_MAX_LINE_BYTES):
            if len(line) == _MAX_LINE_BYTES:
                raise DamagedError(f"line {number} of {file} is over the limit of 1 GiB")
            # Looking at both ends costs little, and finds most damage before the first step.
            if line.startswith(b"{") and line.endswith(b"}\n"):
                yield line, number, offset
            elif text := line.removeprefix(codecs.BOM_UTF8).strip(b" \t\r\n\x1a"):
                if not (text.startswith(b"{") and text.endswith(b"}")):
                    raise DamagedError(f"cannot read line {number} of {file}: {_diagnosis(text)}")
                yield line, number, offset
            number, offset = number + 1, offset + len(line)

    def decoders(self, files: Sequence[File], indexes: Sequence[FileIndex]) -> list[Decode]:
        return [_decode] * len(files)


def _decode(line: bytes) -> Record:
    try:
        return json.loads(line.decode().removeprefix("\ufeff").rstrip("\x1a"))
    except UnicodeDecodeError as error:
        raise ValueError(f"its byte {error.start + 1} is not UTF-8; save the file as UTF-8") from None
    except json.JSONDecodeError as error:
        raise ValueError(f"it is not JSON ({error.msg}, at character {error.pos + 1})") from None


def _diagnosis(text: bytes) -> str:
    if text.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE)) or text[:2] in (b"{\0", b"\0{"):
        return "the file is UTF-16 or UTF-32; save it as UTF-8"
    if text.startswith(b"[") or text == b"{":
        return 'each line must hold one whole object, as to_json(orient="records", lines=True) writes them'
    if text.startswith(b"{"):
        return f"its object is cut short, or goes on in the next line, after {text[-40:]!r}"
    return f"it starts with {text[:40]!r}, and not with a JSON object"
