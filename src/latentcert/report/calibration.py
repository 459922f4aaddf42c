"""Calibrating a finished run and reporting its pass rates, in a folder beside the run and never inside it."""

import re
from pathlib import Path

from latentcert.checks.exhibits import Exhibit, Figure, Lines, Table, series
from latentcert.errors import InputError
from latentcert.report.page import exhibit_page, require_page_or_nothing, require_replaceable
from latentcert.runs.calibration import Calibration, Rate, calibrate
from latentcert.stored.files import json_text, write_file
from latentcert.stored.folder import REPORT
from latentcert.stored.run import StoredRun
from latentcert.workers.cache import leased
from latentcert.workers.scheduler import Scheduler

_TITLE = "Calibration"
_RATES = "calibration.json"
_RATES_OPENING = re.compile(rb'\{\s+"digest": "[0-9a-f]{64}",\s.*"null": \{\s+"trials":', re.DOTALL)


def calibrate_run(run: Path, trials: int | None, power_trials: int, scheduler: Scheduler) -> tuple[Calibration, Path]:
    """Calibrate a finished run, write the rates and their page beside it, and return the rates and the page's path."""
    stored, folder = StoredRun(run), run.resolve().with_name(f"{run.resolve().name}.calibration")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the calibration goes in a folder of that name. Move it.")
    require_replaceable(folder / _RATES, "calibration", lambda opening: bool(_RATES_OPENING.match(opening)))
    require_page_or_nothing(folder / REPORT, _TITLE)
    with leased(scheduler.cache):
        calibration = calibrate(stored, trials, power_trials, scheduler)
    exhibits: list[Exhibit] = [calibration_table(calibration)]
    if calibration.power:
        exhibits.append(_power_figure(calibration))
    introduction = (
        f"How often the test passes data shaped like that of {run.resolve().name}, from its train and dev rows alone."
    )
    write_file(folder / _RATES, json_text(calibration.model_dump(mode="json")))
    write_file(folder / REPORT, exhibit_page(_TITLE, introduction, calibration_notes(calibration), exhibits))
    return calibration, folder / REPORT


def calibration_table(calibration: Calibration) -> Table:
    """A table of how often the test passed on each kind of null data, and at each level of noise."""
    rates: dict[str, Rate] = {f"null: {name}": rate for name, rate in calibration.nulls.items()}
    for point in calibration.power:
        rates[f"noise {point.noise:g}" + (" (the run's own)" if point.noise == calibration.own_noise else "")] = point
    methods = [f"Null {name}: {rate.method}" for name, rate in calibration.nulls.items()]
    if calibration.power:
        methods.append(f"Power: {calibration.methods['power']}")
    return Table(
        name="calibration",
        title="Passes",
        caption=" ".join(methods),
        columns=["trial", "passes", "of", "undecided", "too small", "95% low", "95% high"],
        rows=[[name, r.passes, r.trials, r.undecided, r.untestable, r.low, r.high] for name, r in rates.items()],
    )


def calibration_notes(calibration: Calibration) -> list[str]:
    """The warnings that a reader needs in order to interpret a calibration's pass rates."""
    rates, notes = [*calibration.nulls.values(), *calibration.power], []
    if any(rate.undecided for rate in rates):
        notes.append("An undecided trial is UNTESTABLE because the method could not tell. It counts as not passing.")
    if any(rate.untestable for rate in rates):
        notes.append("Some fresh splits had too few units to pass. Those trials are left out of the intervals.")
    if calibration.power and calibration.own_noise is None:
        notes.append("The run's own noise is not shown: it has no dev error, or one above any that noise alone gives.")
    return notes


def _power_figure(calibration: Calibration) -> Figure:
    """A figure of the share of trials that pass against the noise, with its 95% interval."""
    points, noises = calibration.power, [point.noise for point in calibration.power]
    shares = [p.passes / (p.trials - p.untestable) if p.trials > p.untestable else None for p in points]
    curves = [
        series("passes", shares, noises),
        series("95% low", [point.low for point in points], noises, "control"),
        series("95% high", [point.high for point in points], noises, "control"),
    ]
    own = calibration.own_noise
    if own is not None:
        curves.append(series("the run's own noise", [0.0, 1.0], [own, own], "truth"))
    panel = Lines(x_axis="noise, as a share of the signal", axis="share of trials that pass", series=curves)
    return Figure(name="power", title="Power", caption=calibration.methods["power"], panels=[panel])
