"""Imports what a script is sure to import first, without running a line of the user's own code.

That is the installed packages in its opening `import` statements, in their order, followed into the user's
own modules. It ends at the first statement that does anything else, since that one may set a variable or a
path on which later imports depend.
"""

import ast
import re
import sys
import sysconfig
from collections.abc import Iterator
from importlib import import_module
from importlib.machinery import PathFinder
from importlib.util import find_spec
from pathlib import Path

from gradwire.launch.standby.program import Program

# These count as installed even when they run from a checkout.
_FRAMEWORKS = ("torch", "gradwire", "horovod")
_TRAINING_NAMES = ("DistributedOptimizer", "Feed", "elastic")


class Preloader:
    def __init__(self, program: Program) -> None:
        self._program = program
        self._sources: dict[str, bytes] = {}

    def import_opening(self) -> None:
        module, script = self._program.module, self._program.script
        for path in [script] if script else _files_of(f"{module}.__main__"):
            if not self._follow(path):
                return

    def warm_up(self) -> None:
        """Adds what is imported only at first use, and takes as long again as torch itself."""
        torch, gradwire = sys.modules["torch"], import_module("gradwire")
        # The first optimizer imports torch's compiler, which reads its variables then.
        if not any(re.search(rb"TORCH_?(DYNAMO|INDUCTOR|COMPILE)", text) for text in self._sources.values()):
            torch.optim.SGD([torch.zeros(1)], lr=1.0)
        for name in _TRAINING_NAMES:
            getattr(gradwire, name)

    def _follow(self, path: str) -> bool:
        """True if the file does nothing but import, so that what comes after it may be imported too."""
        if path in self._sources:
            return True
        self._sources[path] = Path(path).read_bytes()
        return all(map(self._take, ast.parse(self._sources[path]).body))

    def _take(self, statement: ast.stmt) -> bool:
        if isinstance(statement, ast.Import):
            return all(self._import(alias.name, []) for alias in statement.names)
        if isinstance(statement, ast.ImportFrom) and statement.module and not statement.level:
            return self._import(statement.module, [alias.name for alias in statement.names])
        return _is_inert(statement)

    def _import(self, module: str, names: list[str]) -> bool:
        package = module.partition(".")[0]
        if (spec := find_spec(package)) is None:
            return False
        if package in _FRAMEWORKS or is_installed(spec.origin):
            __import__(module, fromlist=names)  # which also resolves a lazy package's names
            return True
        files = [path for name in names or ["*"] for path in _files_of(f"{module}.{name}")]
        return bool(files) and all(map(self._follow, files))


def is_installed(origin: str | None) -> bool:
    if origin is None or origin in ("built-in", "frozen"):
        return origin is not None
    is_standard = Path(origin).is_relative_to(sysconfig.get_path("stdlib"))
    return is_standard or not {"site-packages", "dist-packages"}.isdisjoint(Path(origin).parts)


def _is_inert(statement: ast.stmt) -> bool:
    """A docstring, or a constant."""
    if isinstance(statement, ast.Assign):
        is_plain = all(isinstance(target, ast.Name) for target in statement.targets)
    else:
        is_plain = isinstance(statement, ast.Expr)
    return is_plain and not any(isinstance(node, ast.Call) for node in ast.walk(statement))


def _files_of(module: str) -> Iterator[str]:
    """Those that importing it would run, for as many of its parts as are modules. Imports nothing."""
    package, *parts = module.split(".")
    spec = find_spec(package)
    while spec is not None:
        if spec.origin is not None and spec.origin.endswith(".py"):
            yield spec.origin
        folders = spec.submodule_search_locations
        spec = PathFinder.find_spec(parts.pop(0), list(folders)) if parts and folders else None
