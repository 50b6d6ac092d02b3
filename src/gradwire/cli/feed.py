"""`gradwire feed`."""

import logging
import os
import pkgutil
import sys
from pathlib import Path
from typing import Any

import click

from gradwire.errors import UsageError
from gradwire.feed.protocol.addresses import AWS_PORT, SERVICE_PORT
from gradwire.feed.protocol.credentials import read_secret
from gradwire.job import usable_cores
from gradwire.job.settings import LOOPBACK

_PORT = click.IntRange(0, 65535)
_FILE = click.Path(path_type=Path)
_AWS_ONLY = ("aws_port", "batch_size", "epochs", "shuffle", "seed")


@click.group()
def feed() -> None:
    """Make batches for jobs that are started separately."""


@feed.command(context_settings={"show_default": True})
@click.argument("targets", metavar="MODULE:FUNCTION...", nargs=-1, required=True)
@click.option(
    "--feeders", type=click.IntRange(1, 1024), help="Processes that make batches.  [default: cores]"
)
@click.option("--secret-file", type=_FILE, help="Holds the secret that clients must prove.")
@click.option("--bind", default=LOOPBACK, help="The address to listen on.")
@click.option("--port", type=_PORT, default=SERVICE_PORT, help="The gRPC port; 0 picks a free one.")
@click.option("--collate", metavar="MODULE:FUNCTION", help="Turns a list of samples into a batch.")
@click.option("--grpc-only", is_flag=True, help="Send batches through the gRPC port, and open no other.")
@click.option("--tls-cert", type=_FILE, help="A PEM certificate. Implies --grpc-only.")
@click.option("--tls-key", type=_FILE, help="Its PEM key.")
@click.option("--aws", is_flag=True, help="Also serve AWS's protocol, which has NO authentication.")
@click.option("--aws-port", type=_PORT, default=AWS_PORT, help="With --aws: its port.")
@click.option("--batch-size", type=click.IntRange(1), help="With --aws: samples in a batch.")
@click.option(
    "--epochs", type=click.IntRange(1), default=1, help="With --aws: passes before the stream ends."
)
@click.option("--shuffle", is_flag=True, help="With --aws: shuffle each epoch.")
@click.option("--seed", type=click.IntRange(0, 2**64 - 1), default=0, help="With --aws: the seed.")
@click.pass_context
def serve(context: click.Context, /, targets: tuple[str, ...], **flags: Any) -> None:
    """Serve the dataset that each FUNCTION returns, under the function's name.

    Modules are imported from the current folder first. A job reads with
    gw.Feed(gw.feed.Service("HOST:PORT", secret_file=...), batch_size=...).
    """
    _check_flags(context, targets, flags)
    secret = flags["secret_file"] and read_secret(flags["secret_file"])
    sys.path.insert(0, os.getcwd())
    sources = {target.partition(":")[2]: _resolve(target) for target in targets}
    if len(sources) < len(targets):
        raise UsageError("clients ask for a source by its function's name, so give each function its own")
    collate_fn = flags["collate"] and _resolve(flags["collate"])

    from gradwire.feed.service import serve as service

    aws = service.AwsOptions(*(flags[name] for name in _AWS_ONLY)) if flags["aws"] else None
    options = service.ServeOptions(
        feeders=flags["feeders"] or usable_cores(),
        bind=flags["bind"].strip("[]"),
        port=flags["port"],
        secret=secret,
        grpc_only=flags["grpc_only"],
        tls=flags["tls_cert"] and (flags["tls_cert"], flags["tls_key"]),
        aws=aws,
    )
    handler = logging.StreamHandler()
    handler.addFilter(_drop_prefix)
    logging.basicConfig(format="gradwire: %(message)s", handlers=[handler])
    service.serve(sources, collate_fn, options, click.echo)


def _drop_prefix(record: logging.LogRecord) -> bool:
    """The runtime's messages bring the prefix that our format adds."""
    record.msg = str(record.msg).removeprefix("gradwire: ")
    return True


def _check_flags(context: click.Context, targets: tuple[str, ...], flags: dict[str, Any]) -> None:
    if not flags["secret_file"] and not flags["aws"]:
        raise UsageError("feed serve needs --secret-file; make one with `openssl rand -hex 32 > secret`")
    if bool(flags["tls_cert"]) != bool(flags["tls_key"]):
        raise UsageError("--tls-cert and --tls-key go together")
    if not flags["bind"].strip("[]"):
        raise UsageError("--bind is empty; to listen on every interface, say 0.0.0.0")
    if flags["aws"]:
        if not flags["batch_size"] or len(targets) > 1:
            raise UsageError(
                "AWS's trainers choose neither source nor size: give one function and --batch-size"
            )
        if flags["tls_cert"] and not flags["secret_file"]:
            raise UsageError(
                "AWS's protocol is plaintext; TLS protects only the port that needs --secret-file"
            )
        return
    for name in _AWS_ONLY:
        if context.get_parameter_source(name) is not click.core.ParameterSource.DEFAULT:
            raise UsageError(
                f"--{name.replace('_', '-')} needs --aws; other clients set this in their gw.Feed"
            )


def _resolve(target: str) -> Any:
    module, _, function = target.partition(":")
    if not function or module.endswith(".py"):
        raise UsageError(f"write {target!r} as module:function, such as data:build for build() in data.py")
    try:
        found = pkgutil.resolve_name(target)
    except (ImportError, AttributeError, ValueError) as error:
        raise UsageError(f"cannot load {target} from {os.getcwd()}: {error}") from None
    if not callable(found):
        raise UsageError(f"{target} is a {type(found).__name__}; name a function")
    return found
