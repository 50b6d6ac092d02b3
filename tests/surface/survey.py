"""Describes all that programs may rely on: public names, their parameters, and the commands' flags.

At a release, `python -m tests.surface.survey > tests/surface/fixtures/VERSION.json`. Never write one again.
"""

import inspect
import json
from importlib import import_module

import click

import gradwire as gw
from gradwire.cli.main import main
from horovod.runner.flags import build_parser

HOROVOD_MODULES = ["horovod", "horovod.torch", "horovod.torch.elastic"]
# Scripts get these from functions, so their constructors are private.
NOT_CONSTRUCTED = ["gw.Group", "gw.Future", "gw.kv.KVStore", "gw.kv.Optimizer"]
NOT_CONSTRUCTED += [f"gw.sagemaker.{name}" for name in ("Environment", "Channel", "InstanceGroup")]


def survey():
    """Each name's parameters, as in a signature. Those that take no position start with `keyword `."""
    entries = dict(flags("gradwire", main))
    entries |= {f"horovodrun {flag}": [] for flag in build_parser()._option_string_actions}
    for name, value in public_values():
        entries[name] = [] if name in NOT_CONSTRUCTED else parameters(value)
        if inspect.isclass(value):
            entries |= members(name, value)
    return dict(sorted(entries.items()))


def public_values():
    for name in dir(gw):
        value = getattr(gw, name)
        if inspect.ismodule(value):
            yield from ((f"gw.{name}.{inner}", getattr(value, inner)) for inner in value.__all__)
        else:
            yield f"gw.{name}", value
    for module in map(import_module, HOROVOD_MODULES):
        for name, value in vars(module).items():
            if not name.startswith("_") and not inspect.ismodule(value) and not is_imported(value):
                yield f"{module.__name__}.{name}", value


def is_imported(value):
    return callable(value) and not is_ours(value)


def is_ours(value):
    return str(getattr(value, "__module__", "")).partition(".")[0] in ("gradwire", "horovod")


def members(name, kind):
    names = {member for base in kind.__mro__ if is_ours(base) for member in vars(base)}
    return {f"{name}.{member}": parameters(getattr(kind, member)) for member in names if member[0] != "_"}


def parameters(value):
    if inspect.isclass(value) and is_ours(value.__init__):
        value = value.__init__  # and not a `__new__` that passes everything on
    try:
        found = inspect.signature(value).parameters.values()
    except (TypeError, ValueError):
        return []
    marks = {"VAR_POSITIONAL": "*", "VAR_KEYWORD": "**", "KEYWORD_ONLY": "keyword "}
    return [marks.get(p.kind.name, "") + p.name + default(p.default) for p in found if p.name != "self"]


def default(value):
    if value is inspect.Parameter.empty:
        return ""
    return f"={value!r}" if isinstance(value, int | float | str | tuple | None) else "=..."


def flags(name, command):
    yield name, []
    for parameter in command.params:
        if isinstance(parameter, click.Option):
            yield from ((f"{name} {flag}", []) for flag in parameter.opts + parameter.secondary_opts)
    if isinstance(command, click.Group):
        for inner in command.list_commands(None):
            yield from flags(f"{name} {inner}", command.get_command(None, inner))


if __name__ == "__main__":
    print("{", ",\n".join(f"{json.dumps(k)}: {json.dumps(v)}" for k, v in survey().items()), "}", sep="\n")
