"""Catches workers that would read one feed differently, and so lose and repeat samples in silence."""

import os
from collections import Counter
from traceback import FrameSummary

from gradwire.errors import DeadlineError, MismatchError
from gradwire.membership import Member
from gradwire.runtime.context import context


class _FeedsBuilt(Counter[str]):
    """By generation and line. Each generation counts afresh, since a newcomer has built no feed yet."""


class Agreement:
    """Workers know a feed without talking, by the line that builds it and how often that has run."""

    def __init__(self, member: Member, caller: FrameSummary) -> None:
        self._member = member
        self._generation = member.generation
        self._site = f"{os.path.basename(caller.filename)}:{caller.lineno}"
        built, line = context.part(_FeedsBuilt), f"feed/{self._generation}/{self._site}"
        built[line] += 1
        self._key = f"{line}#{built[line]}"

    def check(self, terms: dict[str, int]) -> None:
        """Waits for nobody. Each worker writes before it reads, so the later of two neighbours sees both."""
        member, settings = self._member, self._member.settings
        if member.generation != self._generation:
            return
        member.put(f"{self._key}/{settings.rank}", terms)
        for rank in (settings.rank - 1, settings.rank + 1):
            if not 0 <= rank < settings.workers:
                continue
            try:
                theirs = member.get(f"{self._key}/{rank}", timeout_s=0)
            except DeadlineError:
                continue
            if differing := [key for key in terms if terms[key] != theirs.get(key)]:
                key = differing[0]
                raise MismatchError(
                    f"the feed built at {self._site} has {key} {terms[key]} in {settings.label}, "
                    f"but {theirs.get(key)} in worker {rank}; all need the same source, options and state"
                )
