"""Catches workers that would read one feed differently, and so lose and repeat samples in silence."""

import os
import sys
from collections import Counter
from functools import cache

from gradwire.errors import DeadlineError, MismatchError
from gradwire.membership import Member


@cache
def _feeds_by_site() -> Counter[str]:
    return Counter()


def name_by_caller(depth: int) -> str:
    """A name that workers share without talking: the line that builds the feed, and how often it has."""
    frame = sys._getframe(depth + 1)
    site = f"{os.path.basename(frame.f_code.co_filename)}:{frame.f_lineno}"
    _feeds_by_site()[site] += 1
    return f"{site}#{_feeds_by_site()[site]}"


def check_agreement(member: Member, name: str, terms: dict[str, int]) -> None:
    """Waits for nobody. Each worker writes before it reads, so the later of two neighbours sees the other."""
    settings = member.settings
    member.put(f"feed/{name}/{settings.rank}", terms)
    for rank in (settings.rank - 1, settings.rank + 1):
        if not 0 <= rank < settings.workers:
            continue
        try:
            theirs = member.get(f"feed/{name}/{rank}", timeout_s=0)
        except DeadlineError:
            continue
        if differing := [key for key in terms if terms[key] != theirs.get(key)]:
            key = differing[0]
            raise MismatchError(
                f"the feed built at {name.partition('#')[0]} has {key} {terms[key]} in {settings.label}, "
                f"but {theirs.get(key)} in worker {rank}; all need the same source, options and state"
            )
