"""Runs a script or a module as Python's own command line would."""

import builtins
import os
import sys
from collections.abc import Sequence
from importlib.machinery import SourceFileLoader
from importlib.util import find_spec
from typing import Any


class Program:
    """Sets `sys.path` and `sys.argv` at once, since imports may look at them."""

    def __init__(self, words: Sequence[str]) -> None:
        self.module = words[1] if words[0] == "-m" else None
        self.script = None if self.module else os.path.abspath(words[0])
        sys.argv[:] = ["-m", *words[2:]] if self.module else words
        if not getattr(sys.flags, "safe_path", False):
            sys.path.insert(0, os.path.dirname(os.path.realpath(self.script)) if self.script else os.getcwd())

    def run(self) -> None:
        """In the real `__main__`. runpy's stand-in would be gone while exit handlers still pickle from it."""
        spec: Any = None
        if self.script is not None:
            loader, path = SourceFileLoader("__main__", self.script), self.script
            code = loader.source_to_code(loader.get_data(path), path)
        else:
            spec = find_spec(str(self.module))
            if spec.submodule_search_locations is not None:
                spec = find_spec(f"{self.module}.__main__")
            loader, path, code = spec.loader, spec.origin, spec.loader.get_code(spec.name)
            sys.argv[0] = path
        namespace = vars(sys.modules["__main__"])
        namespace.clear()
        namespace.update(__name__="__main__", __file__=path, __loader__=loader, __spec__=spec, __doc__=None)
        namespace.update(__package__=spec and spec.parent, __cached__=spec and spec.cached)
        namespace.update(__builtins__=builtins)
        exec(code, namespace)
