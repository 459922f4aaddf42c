"""The command line: parse, call, print."""

import io
import sys
from collections.abc import Callable, Sequence
from importlib.metadata import version
from typing import Annotated

import typer

from latentcert.cli import cache, runs, studies
from latentcert.cli.output import BAD_INPUT, INTEGRITY_FAILED, INTERRUPTED, say, warn
from latentcert.schema.errors import InputError, IntegrityError

app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
_COMMANDS: tuple[Callable[..., None], ...] = (
    *(studies.demo, studies.init, studies.check, studies.freeze, studies.run, studies.export),
    *(runs.show, runs.audit, runs.calibrate, runs.compare, runs.schema, cache.cache),
)
for command in _COMMANDS:
    app.command()(command)


def _show_version(wanted: bool) -> None:
    if wanted:
        say(f"latentcert {version('latentcert')}")
        raise typer.Exit


@app.callback()
def _root(
    _: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Print the version.")
    ] = False,
) -> None:
    """Test whether a learned representation can be used, not merely decoded."""


def main(arguments: Sequence[str] | None = None) -> None:
    for stream in (sys.stdout, sys.stderr):
        if isinstance(stream, io.TextIOWrapper):
            stream.reconfigure(errors="backslashreplace")  # A narrow code page must not end a finished run.
    try:
        app(args=arguments, prog_name="latentcert")
    except (InputError, IntegrityError) as error:
        warn(f"error: {error}")
        sys.exit(BAD_INPUT if isinstance(error, InputError) else INTEGRITY_FAILED)
    except OSError as error:
        place = f"{error.filename}: " if error.filename else ""
        warn(f"error: {place}{error.strerror or error}. Put that right and repeat the command; a run resumes.")
        sys.exit(BAD_INPUT)
    except KeyboardInterrupt:
        sys.exit(INTERRUPTED)
