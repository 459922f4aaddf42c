"""Calibrating a finished run. The page is written beside the run, never into it."""

import re
from pathlib import Path

from latentcert.api.pages import require_page_or_nothing, require_replaceable
from latentcert.claims.drawing import series
from latentcert.report.page import exhibit_page
from latentcert.runs.calibration import Calibration, calibrate
from latentcert.runs.folder import REPORT
from latentcert.runs.stored import StoredRun
from latentcert.schema.errors import InputError
from latentcert.schema.exhibits import Exhibit, Figure, Lines, Table
from latentcert.work.scheduler import Scheduler
from latentcert.work.storage import json_text, write_file

_TITLE = "Calibration"
_RATES = "calibration.json"
_RATES_OPENING = re.compile(rb'\{\s+"digest": "[0-9a-f]{64}",\s.*"null": \{\s+"trials":', re.DOTALL)


def calibration_table(calibration: Calibration) -> Table:
    rates = {"null": calibration.null} | {f"noise {point.noise:g}": point for point in calibration.power}
    return Table(
        name="calibration",
        title="Passes",
        caption=" ".join(f"{name.capitalize()}: {text}" for name, text in calibration.methods.items()),
        columns=["trial", "passes", "of", "untestable", "95% low", "95% high"],
        rows=[[name, r.passes, r.trials, r.untestable, r.low, r.high] for name, r in rates.items()],
    )


def calibrate_run(run: Path, trials: int | None, power_trials: int, scheduler: Scheduler) -> tuple[Calibration, Path]:
    stored, folder = StoredRun(run), run.resolve().with_name(f"{run.resolve().name}.calibration")
    if folder.exists() and not folder.is_dir():
        raise InputError(f"{folder} is a file, and the calibration goes in a folder of that name. Move it.")
    require_replaceable(folder / _RATES, "calibration", lambda opening: bool(_RATES_OPENING.match(opening)))
    require_page_or_nothing(folder / REPORT, _TITLE)
    calibration = calibrate(stored, trials, power_trials, scheduler)
    exhibits: list[Exhibit] = [calibration_table(calibration)]
    if points := calibration.power:
        noises = [point.noise for point in points]
        curves = [
            series(
                "passes",
                [p.passes / (p.trials - p.untestable) if p.trials > p.untestable else None for p in points],
                noises,
            ),
            series("95% low", [point.low for point in points], noises, "control"),
            series("95% high", [point.high for point in points], noises, "control"),
        ]
        panel = Lines(x_axis="noise, as a share of the signal", axis="share of trials that pass", series=curves)
        exhibits.append(Figure(name="power", title="Power", caption=calibration.methods["power"], panels=[panel]))
    warnings = []
    if any(rate.untestable for rate in (calibration.null, *points)):
        warnings.append("Some fresh splits had too few units to decide. Those trials are left out of the intervals.")
    introduction = (
        f"How often the test passes data shaped like that of {run.resolve().name}, from its train and dev rows alone."
    )
    write_file(folder / _RATES, json_text(calibration.model_dump(mode="json")))
    write_file(folder / REPORT, exhibit_page(_TITLE, introduction, warnings, exhibits))
    return calibration, folder / REPORT
