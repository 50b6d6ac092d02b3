"""`gradwire report`."""

from importlib.util import find_spec
from pathlib import Path

import click

from gradwire.errors import UsageError
from gradwire.job.recording import RecordingOptions
from gradwire.report.perfetto import render_trace
from gradwire.report.run import Run
from gradwire.trace.runs import REPORT_FILE, TRACE_FILE
from gradwire.trace.summary import describe_table

_FOLDER = click.Path(file_okay=False, path_type=Path)


@click.command()
@click.argument("folder", metavar="[RUN]", required=False, type=_FOLDER)
@click.option("-o", "--output-dir", type=_FOLDER, metavar="DIR", help="Where to write. Default: in RUN.")
def report(folder: Path | None, output_dir: Path | None) -> None:
    """Say where a run's time went, and write a page and a Perfetto trace.

    RUN is a run's folder. Default: the newest in gradwire-runs.
    """
    run = Run.read(folder or Path(RecordingOptions.from_environment().runs_dir).expanduser())
    if (warning := run.missing_workers()) is not None:
        click.echo(f"gradwire: {warning}", err=True)
    for line in (*run.summary(), *map(describe_table, run.tables())):
        click.echo(line)
    output_dir = output_dir or run.folder
    _write(output_dir / TRACE_FILE, render_trace(run))
    if find_spec("plotly") is None:
        raise UsageError('the page needs plotly: run `pip install ".[report]"` in your clone of gradwire')
    from gradwire.report.page import render_page

    _write(output_dir / REPORT_FILE, render_page(run))


def _write(path: Path, text: str) -> None:
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(text, encoding="utf-8")
    except OSError as error:
        raise UsageError(
            f"cannot write {path}: {error.strerror}; choose a folder with --output-dir"
        ) from None
    click.echo(f"wrote {click.format_filename(path)}")
