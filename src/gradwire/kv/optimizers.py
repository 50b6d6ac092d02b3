"""Optimizers as users set them up: MXNet's names, options and defaults."""

import math
import numbers
from collections.abc import Iterable
from typing import Any

from gradwire.errors import UsageError
from gradwire.kv.rule import Rule

_SHARED: dict[str, Any] = {
    "learning_rate": 0.01,
    "wd": 0.0,
    "rescale_grad": 1.0,
    "clip_gradient": None,
    "lazy_update": True,
    "lr_scheduler": None,
    "begin_num_update": 0,
    "multi_precision": True,
}
_OWN: dict[str, dict[str, Any]] = {
    "sgd": {"momentum": 0.0},
    "nag": {"momentum": 0.0},
    "adam": {"learning_rate": 0.001, "beta1": 0.9, "beta2": 0.999, "epsilon": 1e-8},
    "adagrad": {"eps": 1e-7},
    "adadelta": {"rho": 0.9, "epsilon": 1e-5},
    "rmsprop": {
        "learning_rate": 0.001,
        "gamma1": 0.9,
        "gamma2": 0.9,
        "epsilon": 1e-8,
        "centered": False,
        "clip_weights": None,
    },
    "ftrl": {"learning_rate": 0.1, "lamda1": 0.01, "beta": 1.0},
}
_SWITCHES = {"lazy_update", "multi_precision", "centered"}
_LIMITS = {"clip_gradient", "clip_weights"}
_FRACTIONS = {"momentum", "beta1", "beta2", "rho", "gamma1", "gamma2"}


class Optimizer:
    """A name and options, made by `gw.kv.optimizer`. The stores that use it keep the state.

    Options are attributes. Assigning one takes effect at the next push, on servers too.
    """

    def __init__(self, name: str, **options: Any) -> None:
        if not isinstance(name, str) or name.lower() not in _OWN:
            raise UsageError(f"kv: there is no optimizer {name!r}; choose from {', '.join(_OWN)}")
        self._name = name.lower()
        self._options = _SHARED | _OWN[self._name]
        self._updates = 0
        for option, value in options.items():
            self._options[option] = self._checked(option, value)

    @property
    def name(self) -> str:
        return self._name

    @property
    def num_update(self) -> int:
        """The most updates that this worker has asked for on any key, plus `begin_num_update`."""
        return int(self._options["begin_num_update"] + self._updates)

    def set_learning_rate(self, lr: float) -> None:
        self.learning_rate = lr

    def __getattr__(self, option: str) -> Any:
        if option.startswith("_") or option not in self._options:
            raise AttributeError(f"the optimizer has no option {option!r}")
        if option == "learning_rate":
            return self._rate(self.num_update)
        return self._options[option]

    def __setattr__(self, option: str, value: Any) -> None:
        if option.startswith("_"):
            super().__setattr__(option, value)
        elif option == "learning_rate" and self._options["lr_scheduler"] is not None:
            raise UsageError("kv: lr_scheduler decides the learning rate; set that to None first")
        else:
            self._options[option] = self._checked(option, value)

    def __repr__(self) -> str:
        options = ", ".join(f"{option}={value!r}" for option, value in self._options.items())
        return f"gw.kv.optimizer({self._name!r}, {options})"

    def _rate(self, num_update: int) -> float:
        scheduler = self._options["lr_scheduler"]
        if scheduler is None:
            return float(self._options["learning_rate"])
        return float(self._checked("learning_rate", scheduler(num_update)))

    def _checked(self, option: str, value: Any) -> Any:
        if option not in self._options:
            raise UsageError(f"kv: {self._name} has no option {option!r}; it has {', '.join(self._options)}")
        if value is None and (option in _LIMITS or option == "lr_scheduler"):
            return None
        number = float(value) if isinstance(value, numbers.Real) else math.nan
        if option == "lr_scheduler":
            valid, wanted, kept = callable(value), "a function of the update count", value
        elif option in _SWITCHES:
            valid, wanted, kept = number in (0, 1), "True or False", number == 1
        elif option == "begin_num_update":
            valid = number >= 0 and number.is_integer()
            wanted, kept = "a whole number from 0", int(number) if valid else 0
        elif option in _FRACTIONS:
            valid, wanted, kept = 0 <= number < 1, "at least 0 and below 1", number
        elif option in _LIMITS or (option, self._name) == ("learning_rate", "ftrl"):
            valid, wanted, kept = number > 0, "a positive number", number
        elif option == "rescale_grad":
            valid, wanted, kept = math.isfinite(number), "a finite number", number
        else:
            valid, wanted, kept = 0 <= number < math.inf, "a finite number from 0", number
        if not valid:
            raise UsageError(f"kv: {self._name}'s {option} must be {wanted}, not {value!r}")
        return kept


def optimizer(name: str, **options: Any) -> Optimizer:
    """One of sgd, nag, adam, adagrad, adadelta, rmsprop and ftrl, with MXNet's options."""
    return Optimizer(name, **options)


def require_optimizer(value: Any) -> Optimizer:
    if not isinstance(value, Optimizer):
        raise UsageError(f"kv: expected an optimizer from gw.kv.optimizer(name, **options), not {value!r}")
    return value


class Schedule:
    """One use of an optimizer: counts the updates of its keys, and turns its options into rules."""

    def __init__(self, optimizer: Optimizer) -> None:
        self.optimizer = optimizer
        self._counts: dict[int | str, int] = {}

    @property
    def kernel(self) -> str:
        name, options = self.optimizer.name, self.optimizer._options
        if name == "sgd" and options["momentum"]:
            return "sgd_momentum"
        return "rmsprop_centered" if options.get("centered") else name

    def rule(self, keys: Iterable[int | str] = ()) -> Rule:
        """The rule for the next update of `keys`. Call `advance` once that has been sent."""
        options = self.optimizer._options
        updates = max([self.optimizer._updates, *(self._counts.get(key, 0) + 1 for key in keys)])

        def first(*names: str) -> float:
            return next((options[name] for name in names if name in options), 0.0)

        return Rule(
            self.kernel,
            options["lazy_update"],
            options["begin_num_update"],
            self.optimizer._rate(options["begin_num_update"] + updates),
            options["wd"],
            options["rescale_grad"],
            options["clip_gradient"] or math.inf,
            first("momentum", "beta1", "rho", "gamma1", "lamda1"),
            first("beta2", "gamma2", "beta"),
            first("epsilon", "eps"),
            options.get("clip_weights") or math.inf,
        )

    def advance(self, keys: Iterable[int | str]) -> None:
        most = self.optimizer._updates
        for key in keys:
            count = self._counts[key] = self._counts.get(key, 0) + 1
            most = max(most, count)
        self.optimizer._updates = most

    def state(self) -> dict[str, Any]:
        """Plain data. A scheduler is code, so it stays with the script."""
        options = {name: value for name, value in self.optimizer._options.items() if name != "lr_scheduler"}
        return {"name": self.optimizer.name, "options": options, "counts": [*map(list, self._counts.items())]}

    def check(self, state: dict[str, Any]) -> None:
        if state["name"] != self.optimizer.name:
            raise UsageError(
                f"kv: the saved states are {state['name']}'s, but the optimizer is {self.optimizer.name}; "
                "use the optimizer that saved them"
            )

    def load(self, state: dict[str, Any]) -> None:
        self.check(state)
        checked = {name: self.optimizer._checked(name, value) for name, value in state["options"].items()}
        self.optimizer._options.update(checked)
        self._counts = dict(state["counts"])
        self.optimizer._updates = max(self._counts.values(), default=0)
