"""Optimizers as users set them up: MXNet's names, options and defaults."""

import math
import numbers
from collections.abc import Iterable
from dataclasses import dataclass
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
    "rowwise_adagrad": {"eps": 1e-5},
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
_ALIASES = {"groupadagrad": "rowwise_adagrad"}
_SWITCHES = {"lazy_update", "multi_precision", "centered"}
_LIMITS = {"clip_gradient", "clip_weights"}
_FRACTIONS = {"momentum", "beta1", "beta2", "rho", "gamma1", "gamma2"}


@dataclass
class Hyperparameters:
    """The inside of an `Optimizer`, which all its schedules share."""

    name: str
    values: dict[str, Any]
    updates: int = 0

    def rate(self, updates: int) -> float:
        scheduler = self.values["lr_scheduler"]
        if scheduler is None:
            return float(self.values["learning_rate"])
        return float(self.checked("learning_rate", scheduler(self.values["begin_num_update"] + updates)))

    def checked(self, option: str, value: Any) -> Any:
        if option not in self.values:
            raise UsageError(f"kv: {self.name} has no option {option!r}; it has {', '.join(self.values)}")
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
        elif option in _LIMITS or (option, self.name) == ("learning_rate", "ftrl"):
            valid, wanted, kept = number > 0, "a positive number", number
        elif option == "rescale_grad":
            valid, wanted, kept = math.isfinite(number), "a finite number", number
        else:
            valid, wanted, kept = 0 <= number < math.inf, "a finite number from 0", number
        if not valid:
            raise UsageError(f"kv: {self.name}'s {option} must be {wanted}, not {value!r}")
        return kept


class Optimizer:
    """A name and options, made by `gw.kv.optimizer`. The stores that use it keep the state.

    Options are attributes. Assigning one takes effect at the next push, on servers too.
    """

    def __init__(self, name: str, **options: Any) -> None:
        known = _ALIASES.get(name.lower(), name.lower()) if isinstance(name, str) else ""
        if known not in _OWN:
            raise UsageError(f"kv: there is no optimizer {name!r}; choose from {', '.join(_OWN)}")
        self._own = Hyperparameters(known, _SHARED | _OWN[known])
        self._own.values |= {option: self._own.checked(option, value) for option, value in options.items()}

    @property
    def name(self) -> str:
        return self._own.name

    @property
    def num_update(self) -> int:
        """The most updates that this worker has asked for on any key, plus `begin_num_update`."""
        return int(self._own.values["begin_num_update"] + self._own.updates)

    def set_learning_rate(self, lr: float) -> None:
        self.learning_rate = lr

    def __getattr__(self, option: str) -> Any:
        if option.startswith("_") or option not in self._own.values:
            raise AttributeError(f"the optimizer has no option {option!r}")
        return self._own.rate(self._own.updates) if option == "learning_rate" else self._own.values[option]

    def __setattr__(self, option: str, value: Any) -> None:
        if option.startswith("_"):
            super().__setattr__(option, value)
        elif option == "learning_rate" and self._own.values["lr_scheduler"] is not None:
            raise UsageError("kv: lr_scheduler decides the learning rate; set that to None first")
        else:
            self._own.values[option] = self._own.checked(option, value)

    def __repr__(self) -> str:
        options = ", ".join(f"{option}={value!r}" for option, value in self._own.values.items())
        return f"gw.kv.optimizer({self.name!r}, {options})"

    def __hyperparameters__(self) -> Hyperparameters:
        return self._own

    def __getstate__(self) -> dict[str, Any]:
        """Users' pickles hold these names, and the path of this class."""
        fields = dict(vars(self), _name=self.name, _options=self._own.values, _updates=self._own.updates)
        del fields["_own"]
        return fields

    def __setstate__(self, state: dict[str, Any]) -> None:
        fields = vars(self)
        fields.update(state)
        self._own = Hyperparameters(fields.pop("_name"), fields.pop("_options"), fields.pop("_updates"))


def optimizer(name: str, **options: Any) -> Optimizer:
    """One of sgd, nag, adam, adagrad, rowwise_adagrad, adadelta, rmsprop and ftrl, with MXNet's options."""
    return Optimizer(name, **options)


class UpdateSchedule:
    """One use of an optimizer: counts the updates of its keys, and turns its options into rules."""

    def __init__(self, optimizer: Optimizer) -> None:
        if not isinstance(optimizer, Optimizer):
            raise UsageError(
                f"kv: expected an optimizer from gw.kv.optimizer(name, **options), not {optimizer!r}"
            )
        self.optimizer = optimizer
        self._hyper = optimizer.__hyperparameters__()
        self._counts: dict[int | str, int] = {}

    @property
    def kernel(self) -> str:
        name, options = self._hyper.name, self._hyper.values
        if name == "sgd" and options["momentum"]:
            return "sgd_momentum"
        return "rmsprop_centered" if options.get("centered") else name

    def rule(self, keys: Iterable[int | str] = ()) -> Rule:
        """The rule for the next update of `keys`. Call `advance` once that has been sent."""
        options = self._hyper.values
        updates = max([self._hyper.updates, *(self._counts.get(key, 0) + 1 for key in keys)])

        def first(*names: str) -> float:
            return next((options[name] for name in names if name in options), 0.0)

        return Rule(
            self.kernel,
            options["lazy_update"],
            options["begin_num_update"],
            self._hyper.rate(updates),
            options["wd"],
            options["rescale_grad"],
            options["clip_gradient"] or math.inf,
            first("momentum", "beta1", "rho", "gamma1", "lamda1"),
            first("beta2", "gamma2", "beta"),
            first("epsilon", "eps"),
            options.get("clip_weights") or math.inf,
        )

    def advance(self, keys: Iterable[int | str]) -> None:
        most = self._hyper.updates
        for key in keys:
            count = self._counts[key] = self._counts.get(key, 0) + 1
            most = max(most, count)
        self._hyper.updates = most

    def state(self) -> dict[str, Any]:
        """Plain data. A scheduler is code, so it stays with the script."""
        options = {name: value for name, value in self._hyper.values.items() if name != "lr_scheduler"}
        return {"name": self._hyper.name, "options": options, "counts": [*map(list, self._counts.items())]}

    def check(self, state: dict[str, Any]) -> None:
        if state["name"] != self._hyper.name:
            raise UsageError(
                f"kv: the saved states are {state['name']}'s, but the optimizer is {self._hyper.name}; "
                "use the optimizer that saved them"
            )

    def load(self, state: dict[str, Any]) -> None:
        self.check(state)
        checked = {name: self._hyper.checked(name, value) for name, value in state["options"].items()}
        self._hyper.values.update(checked)
        self._counts = dict(state["counts"])
        self._hyper.updates = max(self._counts.values(), default=0)
