"""The commands that take a study. Each imports what it needs when it runs, so that help is instant."""

import os
import shlex
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from typer import Argument, Exit, Option

from latentcert.cli.options import AsJson, Changes, Device, Follows, Ray, Study, Workers
from latentcert.cli.output import REQUIREMENT_UNMET, console, say, say_json, warn
from latentcert.report.terminal import print_summary, print_table
from latentcert.schema.errors import InputError
from latentcert.schema.exhibits import Table
from latentcert.work.folders import user_path

if TYPE_CHECKING:
    from latentcert.api.certificate import Certificate
    from latentcert.runs.plan import Plan
    from latentcert.runs.studies import Draft


def _draft(study: str, changes: list[str] | None) -> "Draft":
    from latentcert.runs.studies import parse_changes, read_study

    return read_study(study, parse_changes(changes or []))


def _planned(study: str, changes: list[str] | None, out: Path | None = None) -> "Plan":
    from latentcert.api.running import make_scheduler
    from latentcert.runs.versions import plan_for

    return plan_for(_draft(study, changes), out, make_scheduler())


def _warn_if_too_large(plan: "Plan") -> None:
    """It may yet be run on another machine."""
    from latentcert.api.running import make_scheduler
    from latentcert.runs.cost import too_large

    if refusal := too_large(plan, make_scheduler()):
        warn(f"It would be refused on this machine's processor. {refusal}")


def _summarise(certificate: "Certificate") -> None:
    print_summary(certificate, console())
    say(f"The rest: latentcert show {shlex.quote(str(certificate.path))}")


def demo(
    out: Annotated[Path, Option(metavar="DIR", parser=user_path, help="Where the runs go.")] = Path("latentcert-demo"),
) -> None:
    """Run one small built-in study of each certificate, offline."""
    from latentcert.api.demo import CAVEAT, run_demo

    certificates, page = run_demo(out)
    for certificate in certificates:
        _summarise(certificate)
        say(f"Report: {certificate.report}\n")
    say(f"{CAVEAT}\n")
    say(f"All reports: {page}")


def init(
    preset: Annotated[str | None, Argument(help="Leave it out to list the presets.", show_default=False)] = None,
    folder: Annotated[Path, Argument(metavar="[DIR]", parser=user_path, help="Where study.toml goes.")] = Path(),
) -> None:
    """Write a commented study.toml from a preset."""
    from latentcert.runs.starter import preset_summaries, starter_text
    from latentcert.work.storage import write_file

    if preset is None:
        for name, summary in preset_summaries().items():
            say(f"{name:18}{summary}")
        return
    text, path = starter_text(preset), folder / "study.toml"
    if os.path.lexists(path):
        raise InputError(f"{path} already exists. Move it, or name another folder.")
    write_file(path, text)
    say(f"Wrote {path}. Next: latentcert check {path}")


def check(study: Study, changes: Changes = None) -> None:
    """Validate a study and its data, and show its splits and expected cost. Nothing is fitted."""
    from latentcert.runs.cost import cost_line

    plan = _planned(study, changes)
    counts = plan.first_primary.inventory.counts
    kinds = list(dict.fromkeys(kind for held in counts.values() for kind in held))
    rows = [[part, *(held.get(kind) for kind in kinds)] for part, held in counts.items()]
    say(f"The {plan.study.certificate} study is valid, with {len(plan.cells)} cell{'s' * (len(plan.cells) > 1)}.")
    print_table(Table(name="splits", title="Splits", columns=["part", *kinds], rows=rows), console())
    for note in dict.fromkeys(note for cell in plan.cells for note in cell.inventory.notes):
        say(note)
    say(cost_line(plan))
    _warn_if_too_large(plan)
    say(f"Method version: {plan.version}")
    say(f"Digest: {plan.digest}")


def freeze(
    study: Study,
    out: Annotated[Path, Option(metavar="RUN", parser=user_path, help="The run folder.", show_default=False)],
    changes: Changes = None,
    follows: Follows = None,
) -> None:
    """Preregister: fix the study, its gates, splits and input hashes, and print a digest to publish."""
    from latentcert.runs.folder import PREREGISTRATION
    from latentcert.runs.runner import freeze_plan

    frozen = freeze_plan(plan := _planned(study, changes, out), out, follows)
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
    from latentcert.api.running import make_scheduler, run_draft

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
    """Write a built-in source's data as user files, with a study.toml that reads them."""
    from latentcert.api.running import make_scheduler
    from latentcert.runs.exporting import export_plan

    say(f"Wrote {export_plan(_planned(study, changes), folder, make_scheduler())}")
