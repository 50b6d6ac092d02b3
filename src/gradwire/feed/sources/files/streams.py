"""Formats whose records follow each other in a stream of bytes, which may be compressed."""

import bz2
import gzip
import io
import itertools
import lzma
import re
import zlib
from abc import abstractmethod
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

import xxhash

from gradwire.errors import Error, UsageError
from gradwire.feed.sources.files.cache import ROW, Beat, BlockWriter
from gradwire.feed.sources.files.format import (
    BLOCKS_PER_WINDOW,
    Block,
    FileIndex,
    Format,
    NewBlock,
    RangeFile,
)
from gradwire.feed.sources.files.listing import File, is_local
from gradwire.storage.errors import DamagedError

COMPRESSED_SUFFIX = r"(\.(gz|gzip|bz2|xz|zst|zstd|lz4))?"

# A compressed block is reached only from the start of its file, so there should be few to a file.
_COMPRESSED_BLOCKS_PER_WINDOW = 8
_LOCAL_READ_BYTES, _REMOTE_READ_BYTES = 1 << 20, 8 << 20
_MAGIC_BY_CODEC = {
    "gzip": rb"\x1f\x8b\x08",
    "bz2": rb"BZh[1-9](1AY&SY|\x17rE8P\x90)",
    "xz": rb"\xfd7zXZ\x00",
    "zstd": rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18",
    "lz4": rb"\x04\x22\x4d\x18",
}
_OPEN_BY_CODEC: dict[str, Any] = {"gzip": gzip.open, "bz2": bz2.open, "xz": lzma.open}

Found = tuple[bytes, int, int]  # a record, its place, and its offset in the stream


class StreamFormat(Format):
    """A block's `start` and `stop` are offsets in the uncompressed stream. `details` names the codec."""

    @abstractmethod
    def records(self, file: File, stream: IO[bytes], block: Block | None) -> Iterator[Found]:
        """Those from the start of that block on, where the stream is; or else all, and checks the end."""

    def index(self, file: File, window_bytes: int, new_block: NewBlock, beat: Beat) -> FileIndex:
        source = _buffered(file, RangeFile(file, beat))
        head = source.peek(16)[:16]
        codec = next((name for name, magic in _MAGIC_BY_CODEC.items() if re.match(magic, head)), None)
        block_bytes = window_bytes // (_COMPRESSED_BLOCKS_PER_WINDOW if codec else BLOCKS_PER_WINDOW)
        blocks: list[Block] = []
        content = xxhash.xxh3_128()
        with _decompressed(file, source, codec) as stream:
            records = self.records(file, stream, None)
            for first in records:
                count = nbytes = 0
                with new_block(len(blocks), is_local(file) and not codec) as writer:
                    for record, place, offset in itertools.chain([first], records):
                        writer.add(record, place, offset)
                        content.update(record)
                        count, nbytes = count + 1, nbytes + len(record) + ROW.size
                        if nbytes >= block_bytes:
                            break
                blocks.append(Block(first[2], offset + len(record), count, nbytes, first[1]))
        return FileIndex(blocks, content.hexdigest(), codec)

    def fill(self, file: File, index: FileIndex, block: Block, writer: BlockWriter, beat: Beat) -> None:
        codec = index.details
        source = RangeFile(file, beat) if codec else RangeFile(file, beat, block.start, block.stop)
        with _decompressed(file, _buffered(file, source), codec) as stream:
            unwanted = block.start if codec else 0
            while unwanted and (skipped := len(stream.read(min(unwanted, _LOCAL_READ_BYTES)))):
                unwanted -= skipped
            count = 0
            for found in itertools.islice(self.records(file, stream, block), block.records):
                writer.add(*found)
                count += 1
        if count != block.records:
            raise DamagedError(f"{file} has changed since it was indexed, but its size and revision have not")

    def stays_in_place(self, file: File, index: FileIndex) -> bool:
        return is_local(file) and not index.details


def _buffered(file: File, source: RangeFile) -> io.BufferedReader:
    most = _LOCAL_READ_BYTES if is_local(file) else _REMOTE_READ_BYTES
    return io.BufferedReader(source, min(most, file.entry.size))


@contextmanager
def _decompressed(file: File, source: io.BufferedReader, codec: str | None) -> Iterator[IO[bytes]]:
    stream: Any = source
    if codec in _OPEN_BY_CODEC:
        stream = io.BufferedReader(_OPEN_BY_CODEC[codec](source), _LOCAL_READ_BYTES)
    elif codec:
        stream = io.BufferedReader(import_pyarrow(f"{file}").CompressedInputStream(source, codec))
    with stream:
        try:
            yield stream
        except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
            if isinstance(error, Error):
                raise
            raise DamagedError(
                f"{file} is damaged or cut short before byte {source.tell()} of its {codec} data: {error}"
            ) from None


def import_pyarrow(purpose: str) -> Any:
    try:
        import pyarrow
    except ImportError:
        raise UsageError(
            f'reading {purpose} needs pyarrow: run `pip install ".[parquet]"` in your clone of gradwire'
        ) from None
    return pyarrow
