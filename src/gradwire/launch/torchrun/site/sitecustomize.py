"""Runs first in each Python that a worker starts, because the agent puts this folder on PYTHONPATH.

It imports nothing until the script imports a module in `_ADAPTERS`, and then hands over to the user's own
`sitecustomize`. That Python may not have gradwire. A script runs as under torchrun without this file.
"""

from __future__ import annotations

import os
import sys

TYPE_CHECKING = False  # `typing` would add to every start
if TYPE_CHECKING:
    from importlib.machinery import ModuleSpec
    from typing import Any


def _adapt_rendezvous(module: Any) -> None:
    from functools import wraps
    from urllib.parse import urlparse

    meet = module.rendezvous

    @wraps(meet)
    def rendezvous(url: str, *args: Any, **kwargs: Any) -> Any:
        meeting = meet(url, *args, **kwargs)  # a generator, which has yet to read the environment
        parts = urlparse(url)
        if parts.scheme in ("env", "tcp"):
            port = parts.port if parts.scheme == "tcp" else os.environ.get("MASTER_PORT")
            is_jobs_store = str(port) == os.environ.get("GRADWIRE_STORE_PORT")
            # Nobody serves a port that the script chose, unless its own rank 0 does.
            os.environ["TORCHELASTIC_USE_AGENT_STORE"] = str(is_jobs_store)
            if is_jobs_store:
                _join_job()
        return meeting

    module.rendezvous = rendezvous


def _join_job() -> None:
    """For `gradwire status` and the run's records.

    A worker's place can be taken once. So this is left to the process that the agent started, which leads
    its session: what a shell script starts may be followed by a program that needs the place.
    """
    from importlib.util import find_spec

    if os.getsid(0) == os.getpid() and find_spec("gradwire") is not None:
        from gradwire.job import Settings
        from gradwire.membership import join
        from gradwire.trace import recorder

        recorder.start(join(Settings.from_environment()))


def _adapt_accelerator(module: Any) -> None:
    from functools import wraps

    construct = module.Accelerator.__init__

    @wraps(construct)
    def construct_and_check(self: Any, *args: Any, **kwargs: Any) -> None:
        construct(self, *args, **kwargs)
        workers = os.environ.get("WORLD_SIZE", "1")
        if self.num_processes == 1 and workers != "1" and os.environ.get("RANK") == "0":
            print(
                f"gradwire: Accelerate ignores the other workers, so it trains {workers} separate models. "
                "On CPUs it needs Accelerator(cpu=True), TrainingArguments(use_cpu=True), "
                "or `gradwire run -e ACCELERATE_USE_CPU=true`",
                file=sys.stderr,
            )

    module.Accelerator.__init__ = construct_and_check


def _settle_torch(module: Any) -> None:
    """A recovery collects garbage, and need not walk over torch's own objects. No tensor exists yet."""
    import gc

    gc.freeze()


_ADAPTERS = {"torch.distributed.rendezvous": _adapt_rendezvous, "accelerate.accelerator": _adapt_accelerator}
if os.environ.get("GRADWIRE_ELASTIC") == "True":
    _ADAPTERS["torch"] = _settle_torch


class _AdaptingFinder:
    """Lets the other finders find a module, and adapts it before its importer sees it."""

    def find_spec(self, name: str, path: Any = None, target: Any = None) -> ModuleSpec | None:
        if name not in _ADAPTERS:
            return None
        later = sys.meta_path[sys.meta_path.index(self) + 1 :]
        others = [finder for finder in later if hasattr(finder, "find_spec")]
        spec: Any = next(filter(None, (finder.find_spec(name, path, target) for finder in others)), None)
        if spec is not None:
            execute = spec.loader.exec_module

            def execute_and_adapt(module: Any) -> None:
                execute(module)
                if module.__name__ == name:  # a loader may serve many modules
                    _ADAPTERS[name](module)

            spec.loader.exec_module = execute_and_adapt
        return spec


# The variables are no longer ours under a torchrun that a worker has started.
if os.environ.get("TORCHELASTIC_RUN_ID", "").startswith("gradwire-"):
    sys.meta_path.insert(0, _AdaptingFinder())

sys.path.remove(os.path.dirname(__file__))
del sys.modules[__name__]
__import__(__name__)  # if there is no other, `site` takes the error as it would have without us
