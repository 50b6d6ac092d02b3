"""Triton's `config.pbtxt`: writing one, and judging whether a model fits one that people may have edited."""

from __future__ import annotations

import logging
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
from google.protobuf import text_format

from gradwire.export.errors import ExportError
from gradwire.export.formats import Format
from gradwire.export.signature import FREE, Port

FILE_NAME = "config.pbtxt"
DEFAULT_MAX_BATCH_SIZE = 256

# Without the schema, every field is a list: of texts, or of nested messages.
Message = defaultdict[str, list[Any]]

logger = logging.getLogger("gradwire")


class Config(NamedTuple):
    name: str
    format: Format
    max_batch_size: int | None  # None accepts what an existing config says
    inputs: list[Port]
    outputs: list[Port]
    is_batched: bool = True  # whether the first axis of every input is the batch
    device: torch.device | None = None  # if the model runs on no other

    def text(self) -> str:
        """Names need no escaping: the exporter admits only plain ones."""
        lines = [
            f'name: "{self.name}"',
            f'platform: "{self.format.platform}"',
            f"max_batch_size: {(self.max_batch_size or DEFAULT_MAX_BATCH_SIZE) if self.is_batched else 0}",
        ]
        for field, ports in (("input", self.inputs), ("output", self.outputs)):
            for port in ports:
                lines += [f"{field} {{", f'  name: "{port.name}"', f"  data_type: {port.data_type}"]
                # Triton refuses empty dims, so one number per sample travels with shape [1].
                dims = list(port.shape) if self.is_batched else [FREE, *port.shape]
                lines += [f"  dims: {dims or [1]}"]
                lines += ["}"] if dims else ["  reshape { shape: [] }", "}"]
        if self.device is not None:
            lines.append(_instance_group(self.device))
        return "\n".join(lines) + "\n"

    def check_fit(self, existing: bytes, url: str) -> None:
        """Raise unless Triton could serve this model under the `existing` config."""
        try:
            config = parse(existing.decode("utf-8-sig"))
            misfits = list(self._misfits(config))
            misfits += self._device_misfits(config["instance_group"], url)
        except (text_format.ParseError, ValueError, TypeError, IndexError, RecursionError) as error:
            raise ExportError(f"{url} is not a valid Triton config ({error}): correct or delete it") from None
        if misfits:
            raise ExportError(
                f"the model does not fit {url}, which all of its versions share: {'; '.join(misfits)}. "
                "Export it under another name, or change that file"
            )

    def _device_misfits(self, groups: list[Message], url: str) -> Iterator[str]:
        """Without a group, Triton uses every GPU that it finds. That may be none, or only the right one."""
        if self.device is None:
            return
        gpus = [] if self.device.type == "cpu" else [str(self.device.index or 0)]
        kind = "KIND_GPU" if gpus else "KIND_CPU"
        if groups and all((_last(group, "kind"), group["gpus"]) == (kind, gpus) for group in groups):
            return
        need = f"the model creates tensors on {self.device}, so it needs `{_instance_group(self.device)}`"
        if gpus and any(
            _last(group, "kind") == "KIND_CPU" or set(group["gpus"]) - {*gpus} for group in groups
        ):
            yield need
        else:
            logger.warning("gradwire: %s, which %s lacks.", need, url)

    def _misfits(self, config: Message) -> Iterator[str]:
        expected = {
            "name": self.name,
            "platform": self.format.platform,
            "backend": self.format.backend,
            "default_model_filename": self.format.file_name,
            "max_batch_size": self.max_batch_size if self.is_batched else 0,
        }
        for field, value in expected.items():
            if value is not None and _last(config, field) not in ("", str(value)):
                yield f"its {field} is {_last(config, field)}, not {value}"
        batched = int(_last(config, "max_batch_size") or 0) > 0
        for field, ports in (("input", self.inputs), ("output", self.outputs)):
            if not config[field] and self.format.backend == "onnxruntime":
                continue  # that backend completes the config from the graph
            port_by_name = {port.name: port for port in ports}
            for entry in config[field]:
                port = port_by_name.pop(_last(entry, "name"), None)
                if port is None:
                    yield f"it has an {field} {_last(entry, 'name')!r} that the model lacks"
                else:
                    yield from _port_misfits(field, entry, port, batched)
            if field == "input" or not config[field]:  # a config may leave some outputs out
                yield from (f"it lacks the model's {field} {name!r}" for name in port_by_name)


def _instance_group(device: torch.device) -> str:
    where = "KIND_CPU" if device.type == "cpu" else f"KIND_GPU gpus: [{device.index or 0}]"
    return f"instance_group {{ kind: {where} }}"


def _port_misfits(field: str, entry: Message, port: Port, batched: bool) -> Iterator[str]:
    if _last(entry, "data_type") != port.data_type:
        yield f"its {field} {port.name!r} is {_last(entry, 'data_type')}, not {port.data_type}"
    dims = [int(extent) for extent in (entry["reshape"][-1]["shape"] if entry["reshape"] else entry["dims"])]
    # Without batching, the config spells out the batch axis, which the model takes at any size.
    shape = list(port.shape) if batched else [*(dims[:1] or [-1]), *port.shape]
    if len(dims) != len(shape) or any(own not in (FREE, size) for own, size in zip(shape, dims, strict=True)):
        yield f"its {field} {port.name!r} has the shape {dims}, not {shape}"


def _last(message: Message, field: str) -> str:
    return message[field][-1] if message[field] else ""


def parse(text: str) -> Message:
    """Read protobuf's text format without a schema.

    protobuf's own parser needs Triton's schema, and cannot skip the customary `instance_group [ {...} ]`.
    """
    return _parse_fields(text_format.Tokenizer(text.splitlines()), closer="")


def _parse_fields(tokens: Any, closer: str) -> Message:
    message: Message = defaultdict(list)
    while not (tokens.TryConsume(closer) if closer else tokens.AtEnd()):
        values = message[tokens.ConsumeIdentifier()]
        tokens.TryConsume(":")
        if tokens.TryConsume("["):
            while not tokens.TryConsume("]"):
                values.append(_parse_value(tokens))
                tokens.TryConsume(",")
        else:
            values.append(_parse_value(tokens))
        if not tokens.TryConsume(","):
            tokens.TryConsume(";")
    return message


def _parse_value(tokens: Any) -> Message | str:
    for opener, closer in ("{}", "<>"):
        if tokens.TryConsume(opener):
            return _parse_fields(tokens, closer)
    token = tokens.token
    if token.startswith(("'", '"')):
        return tokens.ConsumeString()
    if not token.lstrip("+-.")[:1].isalnum():
        raise tokens.ParseError("expected a value")
    tokens.NextToken()
    return token
