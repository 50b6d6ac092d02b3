"""Typed reads of environment variables. An empty variable counts as unset; a bad one is named."""

import math
from collections.abc import Mapping, Sequence

from gradwire.errors import UsageError


class Variables:
    def __init__(self, environ: Mapping[str, str]) -> None:
        self._environ = environ

    def __contains__(self, name: str) -> bool:
        return bool(self._environ.get(name))

    def text(self, name: str, default: str | None = None) -> str:
        """Without a default, the variable is required."""
        if name in self:
            return self._environ[name]
        if default is None:
            raise UsageError(f"the environment variable {name} is not set, although its companions are")
        return default

    def count(self, name: str, default: int | None = None, *, minimum: int = 0) -> int:
        """Without a default, the variable is required."""
        if name not in self and default is not None:
            return default
        text = self.text(name).strip()
        if not (text.isascii() and text.isdigit() and len(text) < 19 and int(text) >= minimum):
            raise self._refuse(name, f"a whole number, {minimum} or more")
        return int(text)

    def seconds(self, name: str, default: float, *, minimum: float = 0) -> float:
        if name not in self:
            return default
        try:
            value = float(self._environ[name])
        except ValueError:
            value = math.nan
        if not minimum <= value < math.inf:
            raise self._refuse(name, f"a number of seconds, {minimum:g} or more")
        return value

    def choice(self, name: str, choices: Sequence[str], default: str) -> str:
        """The matching choice, whatever the variable's case."""
        text = self.text(name, default).strip().lower()
        for choice in choices:
            if choice.lower() == text:
                return choice
        raise self._refuse(name, "one of " + ", ".join(choices))

    def flag(self, name: str, *, default: bool = False) -> bool:
        yes, no = ("1", "true", "yes", "on"), ("0", "false", "no", "off")
        return self.choice(name, yes + no, str(default)) in yes

    def _refuse(self, name: str, expected: str) -> UsageError:
        return UsageError(f"{name}={self._environ[name]!r} is not valid: set it to {expected}")
