"""Tables inside a module that torch's DDP wraps: they are updated when the dense layers' optimizer steps.

That optimizer is not ours, so nobody says when gradients are dropped or unscaled. It is read off the dense
gradients instead: a few values of each are noted when a backward pass ends, and whatever has happened to
those by the next pass, or by the step, is done to the tables' gradients too.
"""

import logging
import weakref
from collections.abc import Callable, Iterable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.modules.module import register_module_module_registration_hook
from torch.optim import Optimizer
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook

from gradwire.collectives import eager
from gradwire.kv.embedding.lookups import TableLookups, push_own
from gradwire.runtime import torch_compat
from gradwire.runtime.backward import after_whole_backward
from gradwire.runtime.step import step_tables_of

_VALUES_NOTED = 32
_ROUNDING = 0.02  # of a bfloat16 gradient, with room to spare

_log = logging.getLogger("gradwire")


class DDPWatch:
    """Finds each DDP that is built around a table. Its hooks stay for the life of the process."""

    def __init__(self) -> None:
        self._steps: weakref.WeakKeyDictionary[nn.Module, _DDPStep] = weakref.WeakKeyDictionary()
        self._is_installed = False

    def install(self) -> None:
        if not self._is_installed:
            self._is_installed = True
            register_module_module_registration_hook(self._on_child)
            register_optimizer_step_pre_hook(self._before_step)
            register_optimizer_step_post_hook(self._after_step)
            torch_compat.before_clipping(self._before_clipping)

    def _on_child(self, parent: nn.Module, name: str, child: nn.Module | None) -> None:
        if isinstance(parent, nn.parallel.DistributedDataParallel) and child is not None:
            found = (table for layer in child.modules() for table in step_tables_of(layer))
            if tables := [table for table in found if isinstance(table, TableLookups)]:
                for table in tables:
                    table.note_model(child)
                step = self._steps[parent] = _DDPStep(child.parameters(), tables)
                parent.register_forward_pre_hook(lambda *_: step.notice_other_update())

    @eager
    def _before_clipping(self, parameters: Sequence[Tensor]) -> None:
        for step in self._steps.values():
            step.notice_clipping(parameters)

    def _before_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if not self._steps:
            return None
        if len(args) > 1 and callable(args[1]):
            return (args[0], partial(self._evaluate, optimizer, args[1]), *args[2:]), kwargs
        if callable(closure := kwargs.get("closure")):
            return args, kwargs | {"closure": partial(self._evaluate, optimizer, closure)}
        self._prepare(optimizer)
        return None

    def _evaluate(self, optimizer: Optimizer, closure: Callable[[], Any]) -> Any:
        loss = closure()
        self._prepare(optimizer)
        return loss

    @eager
    def _prepare(self, optimizer: Optimizer) -> None:
        for step in list(self._steps.values()):
            step.prepare(optimizer)

    def _after_step(self, optimizer: Optimizer, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        if self._steps:
            self._finish()

    @eager
    def _finish(self) -> None:
        for step in list(self._steps.values()):
            step.finish()


class _Noted(NamedTuple):
    weight: Tensor
    gradient: Tensor
    version: int  # of the gradient


class _DDPStep:
    """Every decision to push follows from the dense gradients, so a rank that looked nothing up agrees."""

    def __init__(self, parameters: Iterable[Tensor], tables: Sequence[TableLookups]) -> None:
        self._all_tables = tables
        self._noted: dict[Tensor, _Noted] | None = None  # from the end of a pass until a step
        self._pass: weakref.ref[Callable[[], None]] | None = None  # alive while autograd runs one
        self._is_due = self._has_warned = False
        self._parameters = [parameter for parameter in parameters if parameter.requires_grad]
        hook = partial(_on_gradient, weakref.ref(self))
        handles = [parameter.register_hook(hook) for parameter in self._parameters]
        weakref.finalize(self, lambda: [handle.remove() for handle in handles]).atexit = False
        for table in tables:
            table.wait_for(self)

    @property
    def _tables(self) -> list[TableLookups]:
        return [table for table in self._all_tables if table.ddp_step is self]

    def begin_pass(self) -> None:
        """Call before each gradient of a backward pass is added to the earlier ones."""
        if self._pass is not None and self._pass() is not None:
            return
        if self._noted and any(map(self._is_zeroed, self._noted)):
            self._scale(0)
        # DDP delivers its means in a callback that it queues later than this one.
        end = partial(torch_compat.after_backward, self._note)
        self._pass = weakref.ref(end)
        after_whole_backward(end)

    def forget(self) -> None:
        self._noted, self._is_due = None, False

    @eager
    def notice_other_update(self) -> None:
        """If the dense weights have moved with no step, the tables would wait for ever."""
        if any(
            not torch.allclose(_sample(parameter), noted.weight, rtol=0, atol=0, equal_nan=True)
            and noted.gradient.isfinite().all()
            for parameter, noted in (self._noted or {}).items()
        ):
            self._give_up()

    def notice_clipping(self, parameters: Sequence[Tensor]) -> None:
        if not set(parameters).isdisjoint(self._parameters) and any(table.learns for table in self._tables):
            self._warn("were clipped by a norm that leaves the tables out")

    def prepare(self, optimizer: Optimizer) -> None:
        """Just before an update, which may overwrite the gradients."""
        if self._pass is not None and self._pass() is not None:
            self._give_up()
        if self._noted is None:
            return
        held = {parameter for group in optimizer.param_groups for parameter in group["params"]}
        if held.isdisjoint(self._parameters):
            return
        # A GradScaler leaves the work to a fused optimizer.
        scale, skips = getattr(optimizer, "grad_scale", None), bool(getattr(optimizer, "found_inf", False))
        factor = 0 if skips else self._factor({p: noted for p, noted in self._noted.items() if p in held})
        self._scale(factor if scale is None else factor / float(scale))
        self._noted, self._is_due = None, not skips

    def finish(self) -> None:
        if self._is_due:
            self._is_due = False
            push_own(self._tables)

    def _note(self) -> None:
        self._pass = None
        self._noted = {
            parameter: _Noted(_sample(parameter), _sample(gradient), torch_compat.version(gradient))
            for parameter in self._parameters
            if (gradient := parameter.grad) is not None and not gradient.is_sparse
        }

    def _is_zeroed(self, parameter: Tensor) -> bool:
        assert self._noted is not None
        if parameter.grad is None:
            return True
        return not _sample(parameter.grad).any() and bool(self._noted[parameter].gradient.any())

    def _factor(self, noted: dict[Tensor, _Noted]) -> float:
        """What the script has multiplied these gradients by since the last pass."""
        gradients = [parameter.grad for parameter in noted if parameter.grad is not None]
        if not gradients:
            return 0 if noted else 1
        kept = [own for parameter, own in noted.items() if parameter.grad is not None]
        before = torch.cat([own.gradient.cpu() for own in kept]).double()
        now = torch.cat([_sample(gradient).cpu() for gradient in gradients]).double()
        if not (before.isfinite().all() and before.any()):
            return 1
        factor = float(now @ before / (before @ before))
        is_uniform = (now - factor * before).norm() <= _ROUNDING * now.norm()
        is_edited = [*map(torch_compat.version, gradients)] != [own.version for own in kept]
        if not is_uniform or (is_edited and factor == 1):  # the edit may have missed the noted values
            self._warn("were changed one by one, and the tables' were left as they were")
            return 1
        return factor

    def _scale(self, factor: float) -> None:
        for table in self._tables:
            table.scale_own(factor)

    def _warn(self, what: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            _log.warning(
                "gradwire: between backward and the step, DDP's gradients %s. To clip a model with tables as "
                "one process would, use gw.DistributedOptimizer and its clip_grad_norm_.",
                what,
            )

    def _give_up(self) -> None:
        if tables := self._tables:
            _log.warning(
                "gradwire: DDP's weights change outside an ordinary optimizer.step(), so from now on its "
                "tables are updated by every backward pass. To accumulate, use table.no_sync()."
            )
        self.forget()
        for table in tables:
            table.wait_for(None)
        push_own(tables)


def _on_gradient(step: "weakref.ref[_DDPStep]", gradient: Tensor) -> None:
    if (alive := step()) is not None:
        alive.begin_pass()


def _sample(tensor: Tensor) -> Tensor:
    """Some values from all over it, as real numbers. An odd stride meets different columns."""
    values = tensor.detach().reshape(-1)[:: tensor.numel() // _VALUES_NOTED | 1]
    return values.real.clone()
