"""A finished run, in Python."""

import html
import os
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Any

import numpy as np
import polars as pl
from pydantic import PrivateAttr, ValidationError

from latentcert.checks.arrays import Floats
from latentcert.checks.exhibits import Figure
from latentcert.checks.records import Verdict
from latentcert.errors import InputError, suggestion
from latentcert.execution.readout_chart import ReadoutChart, response_chart
from latentcert.inputs.state import state_columns
from latentcert.report.exhibits import RunExhibits
from latentcert.report.text import caveat_text
from latentcert.stored.charts import PortableChart
from latentcert.stored.files import read_json
from latentcert.stored.folder import CERTIFICATE, DOSSIER, LEDGER, REPORT, verify_files
from latentcert.stored.maps import Latents, Map, StateProbe
from latentcert.stored.records import CertificateRecord, Dossier
from latentcert.stored.run import StoredRun
from latentcert.substitution.response_chart import ResponseChart, stored_chart
from latentcert.trajectories.closure.sites import Fitted
from latentcert.workers.machine import user_path

if TYPE_CHECKING:
    import matplotlib.figure


class Certificate(CertificateRecord):
    """What a run concluded. Its fields mirror `certificate.json`; a notebook shows its report."""

    _path: Path = PrivateAttr()

    @property
    def verdict(self) -> Verdict:
        """The headline's."""
        return self.claims[self.headline].verdict

    @property
    def path(self) -> Path:
        """The run folder."""
        return self._path

    @property
    def report(self) -> Path:
        """The page `report.html`, which is one file that fetches nothing."""
        return self._path / REPORT

    @property
    def figures(self) -> list[str]:
        """The names of the report's figures."""
        return list(self._figures())

    def figure(self, name: str = "gates") -> "matplotlib.figure.Figure":
        """One of the report's figures, to restyle or to save as a PDF.

        Args:
            name: One of `figures`. The default has every gated value against its gate.
        """
        from latentcert.report.figures.layout import draw_figure  # Only drawing pays for importing matplotlib.

        if name not in (figures := self._figures()):
            raise InputError(f'The run has no figure "{name}". {suggestion(name, list(figures))}')
        return draw_figure(figures[name].panels)

    def predictions(self) -> pl.DataFrame:
        """The test evidence, row by row, as a polars frame. Of a sweep, it is the first primary cell's.

        Closure has a row for each step, and rollout for each start and step. Both give the row's `id`, `unit`, action
        and state, and the `predicted_` state that was read from its prediction. In closure, a step's error is
        `map / moved`, each control has its distance, and a `repeat` is not judged. In rollout, `error` and `staying`
        are the squared distances from the true latent, of the prediction and of the start.

        The other two give errors only. Substitution has a row for each entity and branch, with the squared `error`,
        and that of the `population` and of the chart's `floor`. Execution has one for each entity and belief (`row`).
        """
        rows = StoredRun(self._path).test_rows(lambda method: method.predictions)
        if rows is None:
            raise InputError(f"The run scored no test row with a prediction. {self.claims[self.headline].reason}")
        return rows

    def maps(self, site: str | None = None, cell: int | None = None) -> dict[str, Map]:
        """A closure run's fitted maps by action (continuous actions: the one key `all`).

        The defaults are the primary site and the first primary cell. Maps, probes, and the arrays that they and
        `latents` return carry their model and site, in a copy or a pickle too. A map refuses an array or a map that is
        known to come from another.
        """
        fitted, site = self._closure_fit("maps", site, cell)
        fit = fitted.sites[site]
        return {word[0]: Map(word, fitted.model, site, (m,), (fit.subspace,)) for word, m in fit.maps["action"].items()}

    def probe(self, site: str | None = None, cell: int | None = None) -> StateProbe:
        """A closure run's probe, from representations to states. It is the one that `state_available` judged."""
        fitted, site = self._closure_fit("a probe to take away", site, cell)
        if not (fit := fitted.sites[site]).probes:
            raise InputError("The run had no states, so it has no probe. Give them, and run it into a new folder.")
        variables = state_columns(StoredRun(self._path).bundle("loaded", cell, "train").tables["observations"])
        return StateProbe(tuple(variables), fitted.model, site, replace(fit, maps={}), tuple(fitted.labels))

    def subspace(self, site: str | None = None, cell: int | None = None) -> Floats:
        """The directions (width, k) of a closure run's subspace. `h @ directions` gives the coordinates it tested."""
        fitted, site = self._closure_fit("a subspace", site, cell)
        if (subspace := fitted.sites[site].subspace) is None:
            raise InputError('The run tested the whole representation. Set protocol.subspace = "closed" to find one.')
        return np.array(subspace.reader)

    def latents(self, part: str = "train", site: str | None = None, cell: int | None = None) -> Latents:
        """A closure or rollout run's representations of an opened part, sorted by id, with their origin."""
        if self.certificate not in ("closure", "rollout"):
            raise InputError(f"Only closure and rollout runs have latents; this is a {self.certificate} run.")
        run = StoredRun(self._path)
        fitted, loaded = run.bundle("fitted", cell).facts, run.bundle("loaded", cell, part)
        site = self._site(site, loaded.facts["sites"]) or fitted.get("primary") or fitted["site"]
        return Latents(loaded.arrays[f"site/{site}"], model=loaded.facts["model"], site=site)

    def chart(self, cell: int | None = None) -> PortableChart | ReadoutChart:
        """A substitution or execution run's chart. Call it on responses for coordinates; `decode` goes back."""
        if self.certificate == "closure":
            raise InputError("A closure run has no chart. Its fitted maps are in maps().")
        if self.certificate == "rollout":
            raise InputError("A rollout run has no chart. Only substitution and execution runs do.")
        run = StoredRun(self._path)
        if self.certificate == "execution":
            return response_chart(run.bundle("fitted", cell))
        train, protocol = (
            run.bundle("loaded", cell, "train"),
            run.cells[run.first_primary if cell is None else cell]["protocol"],
        )
        if protocol.get("folds"):  # No one fold's chart is the study's, so this one is of all entities.
            chart, _ = ResponseChart.of(train.arrays["responses"], protocol["basis_rank"], protocol["chart_rank"])
        else:
            chart = stored_chart(run.bundle("fitted", cell))
        return PortableChart(tuple(train.facts["queries"]), chart)

    def _figures(self) -> dict[str, Figure]:
        verify_files(self._path, DOSSIER)
        exhibits = RunExhibits.of(self, Dossier.model_validate(read_json(self._path / DOSSIER)))
        return {exhibit.name: exhibit for exhibit in exhibits if isinstance(exhibit, Figure)}

    def _closure_fit(self, wanted: str, site: str | None, cell: int | None) -> tuple[Fitted, str]:
        if self.certificate != "closure":
            raise InputError(f"Only a closure run has {wanted}; this is a {self.certificate} run.")
        fitted = Fitted.from_bundle(StoredRun(self._path).bundle("fitted", cell))
        site = self._site(site, list(fitted.sites)) or fitted.primary
        if (subspace := fitted.sites[site].subspace) is not None and not subspace.rank:
            raise InputError(f'No part of the site "{site}" is closed, so nothing was fitted there.')
        return fitted, site

    @staticmethod
    def _site(site: str | None, sites: list[str]) -> str | None:
        if site is not None and site not in sites:
            raise InputError(f'The run has no site "{site}". {suggestion(site, sites)}')
        return site

    def _caveat_lines(self) -> list[str]:
        return [caveat_text(code, text) for code, text in self.caveats.items()]

    def __repr__(self) -> str:
        about = [self.claims[self.headline].reason, *self._caveat_lines()]
        return f"<Certificate: {self.headline} is {self.verdict}. {' '.join(about)}>"

    def __str__(self) -> str:
        lines = []
        for name, claim in self.claims.items():
            on_dev = {0.0: " Rehearsed on dev, it would not pass.", 1.0: " Rehearsed on dev, it would pass."}
            lines.append(
                f"{name}: {claim.verdict}. {claim.reason}{on_dev.get(self.metrics.get(f'dev.{name}', -1), '')}"
            )
        return "\n".join(
            [
                *lines,
                *self._caveat_lines(),
                f"Standing: {self.standing}",
                f"Method version: {self.method_version}",
                f"Report: {self.report}",
            ]
        )

    def _repr_html_(self) -> str:
        # A frame keeps the report's styles out of the notebook.
        page = html.escape(self.report.read_text("utf-8"))
        return f'<iframe sandbox title="Report" style="width:100%;height:44rem;border:0" srcdoc="{page}"></iframe>'


def load(run: str | os.PathLike[str]) -> Certificate:
    """The certificate of a finished run folder."""
    path = user_path(run).absolute()
    verify_files(path, CERTIFICATE, LEDGER)
    stored: Any = read_json(path / CERTIFICATE)
    try:
        certificate = Certificate.model_validate(stored)
    except ValidationError as error:
        raise InputError(
            f"{path / CERTIFICATE} is not in a format that this version reads ({error.errors()[0]['loc']}). "
            "Upgrade latentcert."
        ) from None
    certificate._path = path
    return certificate
