"""The commands that take finished runs."""

from enum import StrEnum
from pathlib import Path
from typing import Annotated

from typer import Argument, Exit, Option

from latentcert.cli.options import AsJson, Device, Ray, Run, Workers
from latentcert.cli.output import INTEGRITY_FAILED, console, say, say_json, warn
from latentcert.report.terminal import print_details, print_table
from latentcert.report.text import plain
from latentcert.work.folders import user_path

_IGNORED_SHOWN = 20


class Document(StrEnum):
    study = "study"
    certificate = "certificate"


def show(run: Run, as_json: AsJson = False) -> None:
    """Print every claim's reason, and every finding and note, of a finished run."""
    from latentcert.api.certificate import load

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
    from latentcert.audit import audit_run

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
    from latentcert.api.calibrating import calibrate_run, calibration_notes, calibration_table
    from latentcert.api.running import make_scheduler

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
    from latentcert.api.comparing import compare as compare_runs
    from latentcert.runs.comparison import shown_tables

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
    from latentcert.runs.schemas import certificate_schema, study_schema

    say_json(study_schema() if document == Document.study else certificate_schema())
