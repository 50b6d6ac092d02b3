"""Tar shards in WebDataset's convention: neighbouring files that differ only in extension are a record.

The headers are parsed here, since `tarfile` takes a damaged one for the end of the archive, and needs longer
for one than a small sample takes to decode.
"""

import io
import os
import re
import zlib
from collections.abc import Callable, Iterator, Sequence
from typing import IO, NamedTuple

from gradwire.feed.sources.files.dataset import WINDOW_BYTES, Files, FileSource, Transform
from gradwire.feed.sources.files.format import Block, Decode, FileIndex, Record
from gradwire.feed.sources.files.listing import File
from gradwire.feed.sources.files.streams import COMPRESSED_SUFFIX, Found, StreamFormat
from gradwire.storage.errors import DamagedError

_HEADER_BYTES = 512
_END = bytes(_HEADER_BYTES)
_MAX_MEMBER_BYTES = 1 << 30
_KEYS_REMEMBERED = 1 << 16
_REGULAR, _LINKS, _LONG_NAME, _EXTENDED, _SPARSE = b"0\x007", b"12", ord("L"), ord("x"), ord("S")
# A key runs up to the first dot of the file's own name. Names that start with a dot are other tools' notes.
_NAME = re.compile(r"((?:.*/)?[^./]+)\.([^/]+)", re.DOTALL)


class Tar(FileSource):
    """A source for `gw.Feed`: `17.jpg` and `17.cls` make `{"__key__": "17", "jpg": bytes, "cls": bytes}`.

    `transform(record)` makes a sample of that. `files` is a folder, a glob or a list, of paths or URLs, plain
    or compressed. Shuffling mixes `window_bytes` of them at a time. See `docs/sources.md`.
    """

    def __init__(
        self, files: Files, *, transform: Transform | None = None, window_bytes: int = WINDOW_BYTES
    ) -> None:
        super().__init__(files, _TarFormat(), transform, window_bytes)


class _Member(NamedTuple):
    key: str | None  # None for what is no part of a record, such as a folder
    extension: str
    data: bytes
    raw: list[bytes]  # all of its bytes in the archive


class _TarFormat(StreamFormat):
    name = "tar"
    suffix = re.compile(rf"(?i)\.(tar{COMPRESSED_SUFFIX}|tgz|tbz2?|txz|tzst)$")
    place_unit = "the record at byte"

    def records(self, file: File, stream: IO[bytes], block: Block | None) -> Iterator[Found]:
        offset = start = block.start if block else 0
        key, extensions, parts, length = None, set[str](), list[bytes](), 0
        earlier: dict[str | None, set[str]] = {}
        is_ended = False
        try:
            while member := _next_member(stream.read):
                is_ended = member.raw == [_END]
                if member.key is not None and member.key != key:
                    if key is not None:
                        yield b"".join(parts[:length]), start, start
                        _check_together(earlier, key, extensions)
                    key, extensions, parts, start = member.key, set(), [], offset
                if key is not None:
                    parts += member.raw
                if member.key is not None:
                    if member.extension in extensions:
                        raise ValueError(f"it holds {key}.{member.extension} twice")
                    extensions.add(member.extension)
                    length = len(parts)
                offset += sum(map(len, member.raw))
            if block is None and not is_ended:
                raise ValueError("it is cut short, with no end marker")
            if key is not None:
                _check_together(earlier, key, extensions)
                yield b"".join(parts[:length]), start, start
        except ValueError as error:
            after = "" if key is None else f", after {key}"
            raise DamagedError(f"cannot read {file} at byte {offset}{after}: {error}") from None

    def decoders(self, files: Sequence[File], indexes: Sequence[FileIndex]) -> list[Decode]:
        return [_decode] * len(files)


def _check_together(earlier: dict[str | None, set[str]], key: str, extensions: set[str]) -> None:
    """A key may come again with a whole record, but not with the rest of one."""
    if len(earlier) == _KEYS_REMEMBERED:
        earlier.clear()
    if earlier.setdefault(key, extensions).isdisjoint(extensions):
        raise ValueError(f"the files of {key} are not next to each other; pack them with tar --sort=name")


def _decode(data: bytes) -> Record:
    read, record = io.BytesIO(data).read, Record()
    while member := _next_member(read):
        if member.key is not None:
            record["__key__"], record[member.extension] = member.key, member.data
    return record


def _next_member(read: Callable[[int], bytes]) -> _Member | None:
    """None at the end of the stream. An end marker is a member, since archives may have been joined."""
    raw: list[bytes] = []
    overrides: dict[bytes, bytes] = {}
    while True:
        header = read(_HEADER_BYTES)
        if not raw and not header.strip(b"\0"):
            return _Member(None, "", b"", [_END]) if header else None
        _check_header(header)
        kind = header[156]
        is_file = kind not in (_LONG_NAME, _EXTENDED)
        size = int(overrides[b"size"]) if is_file and b"size" in overrides else _number(header[124:136])
        if size > _MAX_MEMBER_BYTES:
            raise ValueError(f"it holds a file of {size} bytes, which is over the limit of 1 GiB")
        data, padding = read(size), read(-size % _HEADER_BYTES)
        if len(data) + len(padding) != size + -size % _HEADER_BYTES:
            raise ValueError("it is cut short")
        raw += header, data, padding
        if is_file:
            break
        overrides |= {b"path": data.rstrip(b"\0")} if kind == _LONG_NAME else _extended_fields(data)
    name = os.fsdecode(overrides.get(b"path") or _name_in(header))
    match = _NAME.fullmatch(name)
    if match and (kind in _LINKS or kind == _SPARSE or any(b"sparse" in field for field in overrides)):
        raise ValueError(f"{name} is a link or sparse; pack it with tar --dereference --hard-dereference")
    if match is None or kind not in _REGULAR:
        return _Member(None, "", b"", raw)
    return _Member(match[1], match[2].lower(), data, raw)


def _check_header(header: bytes) -> None:
    if len(header) < _HEADER_BYTES:
        raise ValueError("it is cut short, or is no tar file")
    # Adler-32's low half is one more than the sum of the bytes, while that is small enough.
    total = (zlib.adler32(header[:256]) & 0xFFFF) + (zlib.adler32(header[256:]) & 0xFFFF) - 2
    stated = header[148:156]
    if stated.strip(b" \0").lstrip(b"0") != b"%o" % (total - sum(stated) + 8 * ord(" ")):
        raise ValueError("a header there is damaged, or this is no tar file")


def _name_in(header: bytes) -> bytes:
    name = header[:100].partition(b"\0")[0]
    has_folder = header[345] and header[257:263] == b"ustar\0"
    return header[345:500].partition(b"\0")[0] + b"/" + name if has_folder else name


def _number(field: bytes) -> int:
    return int.from_bytes(field[1:], "big") if field[0] & 0x80 else int(field.strip(b" \0") or b"0", 8)


def _extended_fields(data: bytes) -> dict[bytes, bytes]:
    """Each is `LENGTH name=value` and a line break."""
    fields = {}
    while data.strip(b"\0"):
        digits = data.partition(b" ")[0]
        if int(digits) <= len(digits):
            raise ValueError("an extended header there is damaged")
        name, _, value = data[len(digits) + 1 : int(digits) - 1].partition(b"=")
        fields[name], data = value, data[int(digits) :]
    return fields
