"""`horovodrun`'s command line and its YAML config file."""

import argparse
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import yaml

from gradwire.errors import UsageError
from horovod.common.options import LOG_LEVELS

_MAX_CONFIG_BYTES = 1 << 20


def _number(
    kind: Callable[[str], float], minimum: float, maximum: float = math.inf
) -> Callable[[Any], float]:
    def parse(text: Any) -> float:
        try:
            value = kind(str(text))
        except ValueError:
            value = math.nan
        if not minimum <= value <= maximum or value == math.inf:
            limit = f"of {minimum} or more" if maximum == math.inf else f"from {minimum} to {maximum}"
            raise argparse.ArgumentTypeError(f"{text!r} is not a {'whole ' * (kind is int)}number {limit}")
        return value

    return parse


def _log_level(text: Any) -> str:
    if str(text).upper() not in LOG_LEVELS:
        raise argparse.ArgumentTypeError(f"{text!r} is not one of {', '.join(LOG_LEVELS)}")
    return str(text).upper()


def _switch(value: Any) -> bool:
    if str(value).lower() not in ("true", "false", "1", "0"):
        raise argparse.ArgumentTypeError(f"{value!r} is neither true nor false")
    return str(value).lower() in ("true", "1")


_COUNT, _POSITIVE, _AMOUNT = _number(int, 0), _number(int, 1), _number(float, 0)


def _plain(value: Any) -> str:
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        value = int(value)
    return str(value)


def _negated(value: bool) -> str:
    return _plain(not value)


def _in_bytes(megabytes: float) -> str:
    return str(int(megabytes * 2**20))


class Tunable(NamedTuple):
    """A flag that only sets `HOROVOD_<variable>` for the workers. A switch also has a `--no-` form."""

    flag: str
    variable: str
    config_key: str
    parse: Callable[[Any], Any]
    render: Callable[[Any], str] = _plain

    @property
    def dest(self) -> str:
        return self.flag.replace("-", "_")


def _same_words(section: str, parse: Callable[[Any], Any], *flags: str) -> list[Tunable]:
    words = [flag.replace("-", "_") for flag in flags]
    return [
        Tunable(flag, word.upper(), f"{section}.{word.removeprefix(f'{section}_')}", parse)
        for flag, word in zip(flags, words, strict=True)
    ]


_EFFECTIVE_TUNABLES = (
    Tunable("fusion-threshold-mb", "FUSION_THRESHOLD", "params.fusion_threshold_mb", _AMOUNT, _in_bytes),
    Tunable("timeline-filename", "TIMELINE", "timeline.filename", str),
    *_same_words("timeline", _switch, "timeline-mark-cycles"),
    Tunable("stall-check", "STALL_CHECK_DISABLE", "stall_check.enabled", _switch, _negated),
    *(
        Tunable(f"stall-check-{when}-time-seconds", variable, f"stall_check.{when}_time_seconds", _AMOUNT)
        for when, variable in (
            ("warning", "STALL_CHECK_TIME_SECONDS"),
            ("shutdown", "STALL_SHUTDOWN_TIME_SECONDS"),
        )
    ),
    Tunable("log-level", "LOG_LEVEL", "logging.level", _log_level),
)
_HIDE_TIMESTAMP = Tunable("log-hide-timestamp", "LOG_HIDE_TIME", "logging.hide_timestamp", _switch)
_IDLE_TUNABLES = (
    Tunable("cycle-time-ms", "CYCLE_TIME", "params.cycle_time_ms", _AMOUNT),
    *_same_words("params", _COUNT, "cache-capacity"),
    *_same_words("params", _switch, "hierarchical-allreduce", "hierarchical-allgather", "torus-allreduce"),
    Tunable("autotune", "AUTOTUNE", "autotune.enabled", _switch),
    Tunable("autotune-log-file", "AUTOTUNE_LOG", "autotune.log_file", str),
    *_same_words("autotune", _COUNT, "autotune-warmup-samples", "autotune-steps-per-sample"),
    *_same_words("autotune", _COUNT, "autotune-bayes-opt-max-samples"),
    *_same_words("autotune", _number(float, 0, 1), "autotune-gaussian-process-noise"),
    *_same_words("library_options", _switch, "mpi-threads-disable"),
    *_same_words("library_options", _COUNT, "num-nccl-streams", "gloo-timeout-seconds"),
    *_same_words("library_options", str, "thread-affinity"),
    _HIDE_TIMESTAMP,
)
_TUNABLES = (*_EFFECTIVE_TUNABLES, *_IDLE_TUNABLES)

# Accepted, and named in one note.
_IDLE_FLAGS = ("mpi", "jsrun", "mpi_args", "binding_args", "disable_cache")
_ELASTIC_FLAGS = ("max_num_proc", "elastic_timeout", "reset_limit", "blacklist_cooldown_range")


def build_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(
        prog="horovodrun", description="Run a Horovod script on gradwire: horovodrun -np 2 python train.py"
    )
    add = parser.add_argument
    add("-np", "--num-proc", type=_POSITIVE, metavar="N", help="the number of workers; required")
    add("-v", "--version", action="store_true", help="show the version of Horovod's interface")
    add("-cb", "--check-build", action="store_true", help="show what this installation supports")
    add("--verbose", action="store_true", help="show where each rank runs")
    add("--start-timeout", type=_number(float, 0.001, 1e7), metavar="SECONDS", help="default: 300")
    add("--config-file", metavar="FILE", help="options in YAML; flags win over it")
    add("--output-filename", metavar="DIR", help="also keep DIR/rank.R/stdout and stderr")
    add("-prefix-timestamp", "--prefix-output-with-timestamp", action="store_true", help="date each line")
    add("command", nargs=argparse.REMAINDER, help="what each worker runs")

    add = parser.add_argument_group("hosts, one of").add_mutually_exclusive_group().add_argument
    add("-H", "--hosts", metavar="LIST", help="as in a:2,b:4; default: this machine")
    add("-hostfile", "--hostfile", metavar="FILE", help="a line for each host, as in `a slots=2`")
    add("--host-discovery-script", metavar="COMMAND", help="prints the hosts; asked once a second")

    add = parser.add_argument_group("network").add_argument
    add("-p", "--ssh-port", type=_number(int, 1, 65535), metavar="PORT")
    add("-i", "--ssh-identity-file", metavar="FILE")
    add("--network-interface", "--network-interfaces", dest="interfaces", action="append", metavar="NAMES")
    add("--tcp", action="store_true", help="keep NCCL off InfiniBand")

    add = parser.add_argument_group("elastic jobs, chosen by --min-np or a discovery script").add_argument
    add("--min-np", "--min-num-proc", dest="min_num_proc", type=_POSITIVE, metavar="N", help="default: -np")
    add("--max-np", "--max-num-proc", dest="max_num_proc", type=_POSITIVE, metavar="N", help="default: all")
    add("--slots-per-host", type=_POSITIVE, metavar="N", help="for a discovered host that names no count")
    add("--elastic-timeout", type=_AMOUNT, metavar="SECONDS", help="to wait for enough slots; default: 600")
    add("--reset-limit", type=_COUNT, metavar="N", help="how often workers may regroup; default: no limit")
    add(
        "--blacklist-cooldown-range",
        type=_number(int, 1, 3600),
        nargs=2,
        metavar=("LOW", "HIGH"),
        help="seconds until a failed worker's slot is used again; default: never",
    )

    workers = parser.add_argument_group("variables for the workers")
    idle = parser.add_argument_group("accepted, with no effect")
    for tunable in _TUNABLES:
        add = (idle if tunable in _IDLE_TUNABLES else workers).add_argument
        about = f"sets HOROVOD_{tunable.variable}"
        if tunable.parse is _switch:
            add(f"--{tunable.flag}", action=argparse.BooleanOptionalAction, help=about)
        else:
            add(f"--{tunable.flag}", type=tunable.parse, metavar="VALUE", help=about)
    add = idle.add_argument
    add("--log-with-timestamp", dest="log_hide_timestamp", action="store_const", const=False)
    add("--log-without-timestamp", dest="log_hide_timestamp", action="store_const", const=True)
    add("--disable-cache", action="store_true")
    add("--mpi-args", metavar="TEXT")
    add("--binding-args", metavar="TEXT")
    controller = idle.add_mutually_exclusive_group()
    for name in ("gloo", "mpi", "jsrun"):
        controller.add_argument(f"--{name}", action="store_true")
    return parser


def parse(arguments: Sequence[str]) -> argparse.Namespace:
    """The flags, filled in from the config file. `unknown_keys` lists what that file has besides."""
    options = build_parser().parse_args(arguments)
    options.unknown_keys = []
    if options.command[:1] == ["--"]:
        del options.command[0]
    if options.config_file is not None:
        _apply_config(options, _read_config(options.config_file))
    return options


def worker_variables(options: argparse.Namespace) -> dict[str, str]:
    values = ((tunable, getattr(options, tunable.dest)) for tunable in _TUNABLES)
    variables = {
        f"HOROVOD_{each.variable}": each.render(value) for each, value in values if value is not None
    }
    return variables | ({"NCCL_IB_DISABLE": "1"} if options.tcp else {})


def is_elastic(options: argparse.Namespace) -> bool:
    return options.host_discovery_script is not None or options.min_num_proc is not None


def without_effect(options: argparse.Namespace) -> list[str]:
    """What was given, and means nothing here."""
    names = [
        *_IDLE_FLAGS,
        *(() if is_elastic(options) else _ELASTIC_FLAGS),
        *(() if options.host_discovery_script else ("slots_per_host",)),
    ]
    given = [n for n in names if getattr(options, n) is not None and getattr(options, n) is not False]
    given += [tunable.dest for tunable in _IDLE_TUNABLES if getattr(options, tunable.dest) is not None]
    return [f"--{name.replace('_', '-')}" for name in given] + options.unknown_keys


def _read_config(path: str) -> Mapping[Any, Any]:
    try:
        with open(path, "rb") as file:
            data = file.read(_MAX_CONFIG_BYTES + 1)
        if len(data) > _MAX_CONFIG_BYTES:
            raise UsageError(f"the config file {path} is larger than {_MAX_CONFIG_BYTES >> 20} MB")
        config = yaml.safe_load(data)
    except OSError as error:
        raise UsageError(f"cannot read the config file {path}: {error.strerror}") from None
    except (yaml.YAMLError, ValueError, RecursionError) as error:
        raise UsageError(f"the config file {path} is not valid YAML: {error}") from None
    if config is not None and not isinstance(config, dict):
        raise UsageError(f"the config file {path} must hold sections, such as `params:` and `timeline:`")
    return config or {}


def _apply_config(options: argparse.Namespace, config: Mapping[Any, Any]) -> None:
    values: dict[str, Any] = {}
    for section, content in config.items():
        if isinstance(content, dict):
            values.update((f"{section}.{key}", value) for key, value in content.items())
        else:
            values[str(section)] = content
    values = {key.lower().replace("-", "_"): value for key, value in values.items() if value is not None}
    tunables = {tunable.config_key: tunable for tunable in _TUNABLES}
    tunables["logging.with_timestamp"] = _HIDE_TIMESTAMP._replace(parse=lambda shown: not _switch(shown))
    for key, value in values.items():
        try:
            if key != "controller" and key not in tunables:
                options.unknown_keys.append(f"{key} in {options.config_file}")
            elif isinstance(value, list | dict | set):
                raise argparse.ArgumentTypeError("it takes a single value")
            elif key == "controller":
                _choose_controller(options, str(value).lower())
            elif getattr(options, tunables[key].dest) is None:
                setattr(options, tunables[key].dest, tunables[key].parse(value))
        except argparse.ArgumentTypeError as error:
            raise UsageError(f"{options.config_file}, {key}: {error}") from None


def _choose_controller(options: argparse.Namespace, name: str) -> None:
    flags = {"gloo": "gloo", "mpi": "mpi", "js": "jsrun", "jsrun": "jsrun"}
    if name not in flags:
        raise argparse.ArgumentTypeError(f"{name!r} is not one of gloo, mpi and jsrun")
    if not (options.gloo or options.mpi or options.jsrun):
        setattr(options, flags[name], True)
