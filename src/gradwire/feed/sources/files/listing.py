"""From a folder, a glob or a list to the data files that it means."""

import logging
import re
from collections.abc import Sequence
from typing import Any, NamedTuple
from urllib.parse import unquote

from gradwire.errors import UsageError
from gradwire.storage.errors import MissingKeyError
from gradwire.storage.fsspec_path import FsspecPath
from gradwire.storage.local import LocalPath
from gradwire.storage.location import Entry, Location
from gradwire.storage.tasks import parallel_map
from gradwire.storage.urls import locate

_PARALLEL_LOOKUPS = 16
_BRACES = re.compile(r"\{(?:(\d+)\.\.(\d+)|([^{}]*,[^{}]*))\}")
_WILDCARD = re.compile(r"\*\*/|\*\*|\*|\?|\[[^\]/]+\]")
# Markers, checksums and work in progress. Spark hides those names too, but for a partition's folder.
_HIDDEN = re.compile(r"(^|/)(\.|_[^=/]*(/|$))")
_NO_DATA = re.compile(r"(?i)(^|/)((dataset_(infos?|dict)|state)\.json|(readme|license)[^/]*|[^/]*\.md)$")
_BARE_PART = re.compile(r"(^|/)(part-|\d)[^./]*(\.(gz|bz2|xz|zst))?$")  # as Hive and Hadoop name their output
_NULL_PARTITION = "__HIVE_DEFAULT_PARTITION__"

_log = logging.getLogger("gradwire.feed")


class File(NamedTuple):
    location: Location
    entry: Entry
    partition: dict[str, Any]  # the columns that its folders' names hold, as in `year=2024/`

    def __str__(self) -> str:
        return str(self.location)


def find_files(patterns: Sequence[str], suffix: re.Pattern[str]) -> list[File]:
    """The files of each pattern in turn, by name, but for those of no bytes."""
    names = [name for pattern in patterns for name in _without_braces(pattern)]
    is_remote = any("://" in name for name in names)

    def find(name: str) -> list[File]:
        return _find(name, suffix)

    found = parallel_map(find, names, _PARALLEL_LOOKUPS) if is_remote else map(find, names)
    files = [file for group in found for file in group if file.entry.size]
    _type_partitions(files)
    return files


def _without_braces(pattern: str) -> list[str]:
    """`a-{08..10}` and `a-{08,09,10}`, as a shell expands them."""
    if (match := _BRACES.search(pattern)) is None:
        return [pattern]
    first, last, listed = match.groups()
    choices = (
        listed.split(",") if listed else [f"{n:0{len(first)}}" for n in range(int(first), int(last) + 1)]
    )
    head, tails = pattern[: match.start()], _without_braces(pattern[match.end() :])
    return [head + choice + tail for choice in choices for tail in tails]


def _find(name: str, suffix: re.Pattern[str]) -> list[File]:
    location = locate(name)
    is_web = isinstance(location, FsspecPath) and location.is_web
    if is_web and ("*" in str(location) or str(location).endswith("/")):
        raise UsageError(f"{location} cannot be listed: name the files, as in .../part-{{000..099}}.tar")
    if "*" not in name or is_web:
        if entry := location.stat():
            return [File(location.absolute(), entry, {})]
        if entries := list(location.walk()):
            return _below(location, _data_among(entries, location, suffix))
    if is_web or (wildcard := _WILDCARD.search(name)) is None:
        raise MissingKeyError(f"cannot read {location}: there is no such file, and no file below it")
    cut = name.rfind("/", 0, wildcard.start()) + 1
    folder, wanted = locate(name[:cut] or "."), _translated(name[cut:].rstrip("/"))
    entries = list(folder.walk(name[cut : wildcard.start()]))
    named = [entry for entry in entries if wanted.fullmatch(entry.name) and not _is_aside(entry.name)]
    in_folders = re.compile(f"{wanted.pattern}/.*", re.DOTALL)
    if not named and not (named := [entry for entry in entries if in_folders.fullmatch(entry.name)]):
        raise MissingKeyError(f"cannot read {location}: no file matches it")
    is_any_name = name.rstrip("/").endswith("*") or not wanted.fullmatch(named[0].name)
    return _below(folder, _data_among(named, location, suffix) if is_any_name else named)


def _translated(glob: str) -> re.Pattern[str]:
    meanings = {"**/": "(?:.*/)?", "**": ".*", "*": "[^/]*", "?": "[^/]"}
    literals, wildcards = _WILDCARD.split(glob), _WILDCARD.findall(glob)
    parts = [meanings.get(each) or each.replace("[!", "[^", 1) for each in wildcards]
    joined = "".join(re.escape(text) + part for text, part in zip(literals, [*parts, ""], strict=True))
    return re.compile(joined, re.DOTALL)


def _is_aside(name: str) -> bool:
    return bool(_HIDDEN.search(name) or _NO_DATA.search(name))


def _data_among(entries: list[Entry], place: Location, suffix: re.Pattern[str]) -> list[Entry]:
    if any(entry.name.startswith("_delta_log/") for entry in entries):
        raise UsageError(
            f"{place} is a Delta table, whose folder also holds rows that were deleted or replaced: "
            "pass the list of its current files"
        )
    data, others = [], []
    for entry in entries:
        if _is_aside(entry.name):
            continue
        if suffix.search(entry.name) or _BARE_PART.search(entry.name):
            data.append(entry)
        elif entry.size:
            others.append(entry.name)
    if others and not data:
        raise UsageError(
            f"{place} holds no file that is named like this format, only such as {min(others)}: "
            "use the source for their format, or name them with a glob or a list"
        )
    if others:
        _log.warning(
            "left out %d files of %s for their names, such as %s; use a glob to say which are data",
            *(len(others), place, min(others)),
        )
    return data


def _below(folder: Location, entries: list[Entry]) -> list[File]:
    folder = folder.absolute()
    files = []
    for entry in sorted(entries):
        pairs = (level.partition("=") for level in entry.name.split("/")[:-1])
        partition = {unquote(key): unquote(value) for key, equals, value in pairs if key and equals}
        files.append(File(folder / entry.name, entry, partition))
    return files


def _type_partitions(files: list[File]) -> None:
    """A column holds integers if all of its folders do. `007` is a name, not a number."""
    values = [(key, value) for file in files for key, value in file.partition.items()]
    texts = {key for key, value in values if not re.fullmatch(rf"0|-?[1-9][0-9]*|{_NULL_PARTITION}", value)}
    for file in files:
        for key, value in file.partition.items():
            file.partition[key] = None if value == _NULL_PARTITION else value if key in texts else int(value)


def is_local(file: File) -> bool:
    return isinstance(file.location, LocalPath)
