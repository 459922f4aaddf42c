"""The command line: parse, call, print. Each command imports what it needs when it runs, so that help is instant."""

import io
import json
import os
import shlex
import sys
from collections import Counter
from collections.abc import Sequence
from enum import StrEnum
from importlib.metadata import version
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer
from rich.console import Console
from typer import Argument, Exit, Option

from latentcert.errors import InputError, IntegrityError, plain, plain_lines
from latentcert.workers.machine import user_path

if TYPE_CHECKING:
    from latentcert.report.certificate import Certificate
    from latentcert.runs.plan import Plan
    from latentcert.runs.studies import Draft


BAD_INPUT, REQUIREMENT_UNMET, INTEGRITY_FAILED, INTERRUPTED = 2, 3, 4, 130
"""Exit statuses."""


Study = Annotated[str, Argument(metavar="STUDY", help="A TOML file, or a preset's name.", show_default=False)]
Run = Annotated[Path, Argument(metavar="RUN", parser=user_path, help="A finished run folder.", show_default=False)]
Changes = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a dotted key of the study. Repeatable.")
]
Follows = Annotated[
    Path | None, Option(metavar="RUN", parser=user_path, help="An earlier run that this study builds on.")
]
Workers = Annotated[int, Option(min=1, metavar="N", help="Worker processes on this machine.")]
Device = Annotated[str, Option(help="Where models run, such as cpu or cuda.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="A Ray cluster to work on.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]


_IGNORED_SHOWN = 20


class Document(StrEnum):
    """The files of which `schema` can print a JSON Schema."""

    study = "study"
    certificate = "certificate"


def demo(
    out: Annotated[Path, Option(metavar="DIR", parser=user_path, help="Where the runs go.")] = Path("latentcert-demo"),
) -> None:
    """Run one small built-in study of each certificate, offline."""
    from latentcert import api
    from latentcert.papers.demo import run_demo

    certificates, page, note = run_demo(out, api.run)
    for certificate in certificates:
        _summarise(certificate)
        say(f"Report: {certificate.report}\n")
    say(f"{note}\n")
    say(f"All reports: {page}")


def init(
    preset: Annotated[str | None, Argument(help="Leave it out to list the presets.", show_default=False)] = None,
    folder: Annotated[Path, Argument(metavar="[DIR]", parser=user_path, help="Where study.toml goes.")] = Path(),
) -> None:
    """Write a commented study.toml from a preset."""
    from latentcert.papers import CATALOGUE
    from latentcert.runs.templates import preset_summaries, starter_text
    from latentcert.stored.files import write_file

    if preset is None:
        for name, summary in preset_summaries(CATALOGUE).items():
            say(f"{name:18}{summary}")
        return
    text, path = starter_text(preset, CATALOGUE), folder / "study.toml"
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. Move it, or name another folder.")
    write_file(path, text)
    say(f"Wrote {path}. Next: latentcert check {path}")


def check(study: Study, changes: Changes = None) -> None:
    """Validate a study and its data, and show its splits and expected cost. Nothing is fitted."""
    from latentcert.checks.exhibits import Table
    from latentcert.report.terminal import print_table
    from latentcert.runs.plan import cost_line

    plan = _planned(study, changes)
    counts = plan.first_primary.inventory.counts
    kinds = list(dict.fromkeys(kind for held in counts.values() for kind in held))
    rows = [[part, *(held.get(kind) for kind in kinds)] for part, held in counts.items()]
    noun = ("model" if plan.study.models else "cell") + "s" * (len(plan.cells) > 1)
    say(f"The {plan.study.certificate} study is valid, with {len(plan.cells)} {noun}.")
    print_table(Table(name="splits", title="Splits", columns=["part", *kinds], rows=rows), console())
    for note in plan.notes:
        say(note)
    say(cost_line(plan))
    _warn_if_too_large(plan)
    say(f"Digest: {plan.digest}")


def freeze(
    study: Study,
    out: Annotated[Path, Option(metavar="RUN", parser=user_path, help="The run folder.", show_default=False)],
    changes: Changes = None,
    follows: Follows = None,
) -> None:
    """Preregister: fix the study, its gates, splits and input hashes, and print a digest to publish."""
    from latentcert.api import make_scheduler
    from latentcert.runs.pipeline import freeze_plan
    from latentcert.stored.folder import PREREGISTRATION

    plan = _planned(study, changes)
    frozen = freeze_plan(plan, out, follows, make_scheduler())
    for note in plan.draft.notes:
        warn(note)
    _warn_if_too_large(plan)
    warn(f"Frozen, with the standing {frozen['standing']}. Post {out / PREREGISTRATION} on a registry. The digest:")
    say(frozen["digest"])


def run(
    study: Study,
    out: Annotated[
        Path | None, Option(metavar="RUN", parser=user_path, help="The run folder. Default: one under ./runs.")
    ] = None,
    changes: Changes = None,
    follows: Follows = None,
    as_json: AsJson = False,
    require: Annotated[
        list[str] | None, Option(metavar="CLAIM", help="Exit 3 unless it is SUPPORTED. Repeatable.")
    ] = None,
    no_record: Annotated[bool, Option("--no-record", help="Leave the record of opened holdouts alone.")] = False,
    workers: Workers = 1,
    device: Device = "cpu",
    ray: Ray = None,
) -> None:
    """Freeze if needed, fit, unseal, score, decide and write the report. Run again, it resumes."""
    from latentcert.api import make_scheduler, run_draft

    scheduler = make_scheduler(workers, device, ray)
    certificate = run_draft(_draft(study, changes), out, follows, not no_record, scheduler, require or ())
    if as_json:
        say_json(certificate.model_dump(mode="json"))
    else:
        _summarise(certificate)
    (warn if as_json else say)(f"Report: {certificate.report}")
    if unmet := [name for name in require or [] if certificate.claims[name].verdict != "SUPPORTED"]:
        warn(f"Required, and not SUPPORTED: {', '.join(unmet)}.")
        raise Exit(REQUIREMENT_UNMET)


def export(
    study: Study,
    folder: Annotated[
        Path, Argument(metavar="DIR", parser=user_path, help="A new or empty folder.", show_default=False)
    ],
    changes: Changes = None,
) -> None:
    """Write the data of a built-in source, or of a run made from arrays, as files with a study.toml."""
    from latentcert.api import make_scheduler
    from latentcert.runs.exporting import export_study

    say(f"Wrote {export_study(_draft(study, changes), folder, make_scheduler())}")


def show(run: Run, as_json: AsJson = False) -> None:
    """Print every claim's reason, and every finding and note, of a finished run."""
    from latentcert.report.certificate import load
    from latentcert.report.terminal import print_details

    certificate = load(run)
    if as_json:
        say_json(certificate.model_dump(mode="json"))
    else:
        print_details(certificate, console())
    (warn if as_json else say)(f"Report: {certificate.report}")


def audit(
    run: Run,
    digest: Annotated[str | None, Option(help="The digest that was posted; the run must have it.")] = None,
    recapture: Annotated[int, Option(min=0, metavar="N", help="Also run N prompts and patches through the model.")] = 0,
    model: Annotated[str | None, Option(help="Where the model is now, for --recapture.")] = None,
    device: Device = "cpu",
    as_json: AsJson = False,
) -> None:
    """Recompute the certificate with separate code."""
    from latentcert.audit.run import audit_run

    if recapture and model is None:
        from latentcert.runs.history import remembered_model

        model = remembered_model(run)
    found = audit_run(run, digest=digest, recapture=recapture, model=model, device=device)
    if as_json:
        say_json(found.model_dump(mode="json"))
    else:
        sections = {"Verified": found.verified, "Not verified": found.not_verified}
        if found.ignored:
            more = len(found.ignored) - _IGNORED_SHOWN
            rest = [f"And {more:,} more, which --json lists."] if more > 0 else []
            sections["Ignored, as no part of the run"] = [*found.ignored[:_IGNORED_SHOWN], *rest]
        for title, lines in sections.items():
            say("\n".join([f"{title}:", *(f"  - {plain(line)}" for line in lines)]))
    if not found.passed:
        warn("\n".join(["The audit FAILED:", *(f"  - {plain(fault)}" for fault in found.faults)]))
        raise Exit(INTEGRITY_FAILED)
    (warn if as_json else say)(f"The audit passed. Digest: {found.digest}")


def calibrate(
    run: Run,
    trials: Annotated[int | None, Option(min=1, help="Trials of each null. Default: 100, or 20 for execution.")] = None,
    power_trials: Annotated[int, Option(min=0, help="Trials at each level of noise.")] = 20,
    workers: Workers = 1,
    device: Device = "cpu",
    as_json: AsJson = False,
    ray: Ray = None,
) -> None:
    """Measure the test's false-pass rate and power on data shaped like this run's."""
    from latentcert.api import make_scheduler
    from latentcert.report.calibration import calibrate_run, calibration_notes, calibration_table
    from latentcert.report.terminal import print_table

    calibration, page = calibrate_run(run, trials, power_trials, make_scheduler(workers, device, ray))
    if as_json:
        say_json(calibration.model_dump(mode="json"))
    else:
        print_table(calibration_table(calibration), console())
        for note in calibration_notes(calibration):
            say(note)
    (warn if as_json else say)(f"Report: {page}")


def compare(
    runs: Annotated[
        list[Path], Argument(metavar="RUN...", parser=user_path, help="Finished run folders.", show_default=False)
    ],
    out: Annotated[Path, Option(metavar="PAGE", parser=user_path, help="The page to write.")] = Path("comparison.html"),
    as_json: AsJson = False,
) -> None:
    """Set runs side by side, with paired differences from the first where they share test items."""
    from latentcert.report.comparison import compare as compare_runs
    from latentcert.report.comparison import shown_tables
    from latentcert.report.terminal import print_table

    comparison = compare_runs(runs, out)
    if as_json:
        say_json(comparison.model_dump(mode="json"))
    else:
        for table in shown_tables(comparison):
            print_table(table, console())
    for warning in comparison.warnings:
        warn(f"warning: {warning}")
    (warn if as_json else say)(f"Report: {out}")


def schema(document: Annotated[Document, Argument(show_default=False)]) -> None:
    """Print the JSON Schema of a study file or of a certificate."""
    from latentcert.papers import CATALOGUE
    from latentcert.runs.templates import certificate_schema, study_schema

    say_json(study_schema(CATALOGUE) if document == Document.study else certificate_schema())


def cache(clear: Annotated[bool, Option("--clear", help="Remove every cached result.")] = False) -> None:
    """Show where the cache is and what it holds, or empty it."""
    from latentcert.workers.cache import UNNAMED_RUNS, entries, evict, folder_size
    from latentcert.workers.machine import CACHE_SETTING, cache_bound, cache_folder, size_text

    folder, bound = cache_folder(), cache_bound()
    if clear and not evict(folder, 0):
        raise InputError(f"A running study is using {folder}. Clear it when that has ended.")
    sizes: Counter[str] = Counter()
    for entry in entries(folder):
        sizes[entry.folder.parent.name] += entry.size
    say(f"{folder} holds {size_text(sizes.total())}. Its bound, {CACHE_SETTING}, is {bound / 1e9:g}.")
    for task, size in sizes.most_common():
        say(f"  {task}: {size_text(size)}")
    if runs := folder_size(folder / UNNAMED_RUNS):
        say(f"Runs that were given no out take {size_text(runs)} more, in {folder / UNNAMED_RUNS}. They are kept.")


def _draft(study: str, changes: list[str] | None) -> "Draft":
    """The study that a command names, with its `--set` changes."""
    from latentcert.papers import CATALOGUE
    from latentcert.runs.studies import parse_changes, read_study

    return read_study(study, parse_changes(changes or []), CATALOGUE)


def _planned(study: str, changes: list[str] | None) -> "Plan":
    """The study that a command names, validated and with its inputs hashed."""
    from latentcert.api import make_scheduler
    from latentcert.runs.several import plan_study

    return plan_study(_draft(study, changes), make_scheduler())


def _warn_if_too_large(plan: "Plan") -> None:
    """Warn if the study would not fit in this machine's memory. It is no error, since it may be run elsewhere."""
    from latentcert.api import make_scheduler
    from latentcert.runs.plan import too_large

    if refusal := too_large(plan, make_scheduler()):
        warn(f"It would be refused on this machine's processor. {refusal}")


def _summarise(certificate: "Certificate") -> None:
    """Print a certificate's summary, and the command that shows the rest."""
    from latentcert.report.terminal import print_summary

    print_summary(certificate, console())
    say(f"The rest: latentcert show {shlex.quote(str(certificate.path))}")


def console() -> Console:
    """A console for standard output that reads no markup in users' text."""
    return Console(markup=False, emoji=False, highlight=False)


def say(text: str) -> None:
    """Print a result on standard output, with any terminal escapes in it made inert."""
    print(plain_lines(text))


def warn(text: str) -> None:
    """Print a message on standard error, with any terminal escapes in it made inert."""
    print(plain_lines(text), file=sys.stderr)


def say_json(value: object) -> None:
    """Print a value as JSON on standard output."""
    print(json.dumps(value, indent=1, allow_nan=False))


app = typer.Typer(add_completion=False, no_args_is_help=True, pretty_exceptions_enable=False, rich_markup_mode=None)
for command in (demo, init, check, freeze, run, export, show, audit, calibrate, compare, schema, cache):
    app.command()(command)


def _show_version(wanted: bool) -> None:
    """Print the installed version and exit, if `--version` was given."""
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
    """Run the command line, turning the errors that users can mend into a message and an exit status."""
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
