"""The `gradwire` command group."""

import sys
from importlib import import_module
from typing import Any

import click

from gradwire._version import __version__
from gradwire.errors import Error
from gradwire.job.system import require_linux
from gradwire.launch.errors import exit_status

# Each lives in the module of the same name, which loads only when it is needed.
_COMMANDS = ("run", "status", "report", "feed", "bench", "doctor")


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_COMMANDS)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _COMMANDS:
            return None
        return getattr(import_module(f"gradwire.cli.{cmd_name}"), cmd_name)

    def main(self, *args: Any, **kwargs: Any) -> Any:
        """Our errors explain themselves, so they get no traceback."""
        try:
            require_linux()
            return super().main(*args, **kwargs)
        except Error as error:
            click.echo(f"gradwire: {error}", err=True)
            sys.exit(exit_status(error))


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(__version__, prog_name="gradwire")
def main() -> None:
    """Distributed training for PyTorch."""
