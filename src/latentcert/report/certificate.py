"""`load` and the `Certificate` that it returns: a finished run of any release, in Python."""

import html
import os
from pathlib import Path
from typing import TYPE_CHECKING

import polars as pl
from pydantic import PrivateAttr, ValidationError

from latentcert.checks.arrays import Floats
from latentcert.checks.exhibits import Figure
from latentcert.checks.records import Verdict
from latentcert.errors import InputError, plain, suggestion
from latentcert.report.exhibits import RunExhibits
from latentcert.report.text import caveat_text, model_text
from latentcert.stored.charts import PortableChart, ReadoutChart
from latentcert.stored.files import read_json
from latentcert.stored.fits import read_chart, read_latents, read_maps, read_probe, read_subspace
from latentcert.stored.folder import CERTIFICATE, DOSSIER, LEDGER, REPORT, verify_files
from latentcert.stored.maps import Latents, Map, StateProbe
from latentcert.stored.pickles import public
from latentcert.stored.predictions import read_predictions
from latentcert.stored.records import CertificateRecord, Dossier, ranking_frame
from latentcert.stored.run import StoredRun
from latentcert.stored.upgrade import certificate_fields
from latentcert.workers.machine import user_path

if TYPE_CHECKING:
    import matplotlib.figure

_REHEARSALS = {0.0: " Rehearsed on dev, it would not pass.", 1.0: " Rehearsed on dev, it would pass."}


@public
class Certificate(CertificateRecord):
    """What a run concluded. Its fields mirror `certificate.json`; a notebook shows its report."""

    _path: Path = PrivateAttr()

    @property
    def verdict(self) -> Verdict:
        """The verdict of the headline claim."""
        return self.claims[self.headline].verdict

    @property
    def reason(self) -> str:
        """Why the headline claim has its verdict."""
        return self.claims[self.headline].reason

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
        """Draw one of the report's figures, to restyle or to save as a PDF.

        Args:
            name: One of `figures`. The default has every gated value against its gate.
        """
        from latentcert.report.figures.layout import draw_figure  # Only drawing pays for importing matplotlib.

        figures = self._figures()
        if name not in figures:
            raise InputError(f'The run has no figure "{name}". {suggestion(name, list(figures))}')
        return draw_figure(figures[name].panels)

    def ranking(self, whole: bool = False) -> pl.DataFrame:
        """Several models as a polars frame, best first: `model`, `verdict`, `value`, `low`, `high`, `tied_with_best`.

        `value` is the metric `skill`, or `relative` for planning. The truly best model is among the tied ones in at
        least 95% of studies.

        Args:
            whole: Whether to add each model's paired `difference` from the first, with its interval, and its `reason`.
        """
        return ranking_frame(self.models, whole)

    def predictions(self, cell: int | str | None = None) -> pl.DataFrame:
        """The test evidence, row by row, as a polars frame.

        Here and below, `cell` is the place of a sweep's cell or a model's name. The default is the first primary
        cell, or the leading model.

        Closure has a row for each step, and rollout for each start and step. Both give the row's `id`, `unit`, action
        and state, and the `predicted_` state that was read from its prediction. In closure, a step's error is
        `map / moved`, each control has its distance, and a `repeat` is not judged. In rollout, `error` and `staying`
        are the squared distances from the true latent, of the prediction and of the start.

        Planning has a row for each problem, with what the `model`, `reference` and `blind` planners achieved.

        The other two give errors only. Substitution has a row for each entity and branch, with the squared `error`,
        and that of the `population` and of the chart's `floor`. Execution has one for each entity and belief (`row`).
        """
        rows = read_predictions(StoredRun(self._path), self._cell(cell))
        if rows is None:
            raise InputError(f"The run scored no test row with a prediction. {self.claims[self.headline].reason}")
        return rows

    def maps(self, site: str | None = None, cell: int | str | None = None) -> dict[str, Map]:
        """A closure run's fitted maps by action (continuous actions: the one key `all`).

        An action with arguments has a key such as `"verb=pour, source=2, target=5"`.

        The defaults are the primary site and the first primary cell. Maps, probes, and the arrays that they and
        `latents` return carry their model and site, in a copy or a pickle too. A map refuses an array or a map that is
        known to come from another.
        """
        return read_maps(StoredRun(self._path), site, self._cell(cell))

    def probe(self, site: str | None = None, cell: int | str | None = None) -> StateProbe:
        """A closure run's probe, from representations to states. It is the one that `state_available` judged."""
        return read_probe(StoredRun(self._path), site, self._cell(cell))

    def subspace(self, site: str | None = None, cell: int | str | None = None, *, basis: bool = False) -> Floats:
        """The directions (width, k) of a closure run's subspace. `h @ directions` gives the coordinates it tested.

        With `basis`, it is the subspace's orthonormal basis: adding `d @ basis.T` to h adds d to those coordinates.
        """
        return read_subspace(StoredRun(self._path), site, self._cell(cell), basis)

    def latents(self, part: str = "train", site: str | None = None, cell: int | str | None = None) -> Latents:
        """A closure, rollout or planning run's representations of an opened part, sorted by id."""
        return read_latents(StoredRun(self._path), part, site, self._cell(cell))

    def chart(self, cell: int | str | None = None) -> PortableChart | ReadoutChart:
        """A substitution or execution run's chart. Call it on responses for coordinates; `decode` goes back."""
        return read_chart(StoredRun(self._path), self._cell(cell))

    def _cell(self, cell: int | str | None) -> int | None:
        """Return the place of the cell that a user gave by its place or by its model's name."""
        if not isinstance(cell, str):
            return cell
        models = {each.model: each for each in self.models}
        if cell not in models:
            raise InputError(f'The run has no model "{cell}". {suggestion(cell, models)}')
        if models[cell].cell is None:
            raise InputError(f'The run holds nothing of "{cell}". {models[cell].reason}')
        return models[cell].cell

    def _figures(self) -> dict[str, Figure]:
        """Return the data of the report's figures, by name."""
        verify_files(self._path, DOSSIER)
        exhibits = RunExhibits.of(self, Dossier.model_validate(read_json(self._path / DOSSIER)))
        return {exhibit.name: exhibit for exhibit in exhibits if isinstance(exhibit, Figure)}

    def _caveat_lines(self) -> list[str]:
        """Return a line of text for each caveat."""
        return [caveat_text(code, text) for code, text in self.caveats.items()]

    def __repr__(self) -> str:
        """Give the headline's verdict, reason and caveats, and the release that judged it, on one line."""
        about = [self.claims[self.headline].reason, *self._caveat_lines(), f"Judged by {self.judged_by}."]
        return plain(f"<Certificate: {self.headline} is {self.verdict}. {' '.join(about)}>")

    def __str__(self) -> str:
        """Give a line for each claim and caveat, and then the standing, the release and the report's path."""
        lines = [model_text(each, self.models) for each in self.models]
        for name, claim in self.claims.items():
            rehearsal = _REHEARSALS.get(self.metrics.get(f"dev.{name}", -1), "")
            lines.append(f"{name}: {claim.verdict}. {claim.reason}{rehearsal}")
        lines += self._caveat_lines()
        lines += [f"Standing: {self.standing}", f"Judged by: {self.judged_by}", f"Report: {self.report}"]
        return "\n".join(map(plain, lines))

    def _repr_html_(self) -> str:
        """Return the report as a notebook shows it."""
        # A frame keeps the report's styles out of the notebook.
        page = html.escape(self.report.read_text("utf-8"))
        return f'<iframe sandbox title="Report" style="width:100%;height:44rem;border:0" srcdoc="{page}"></iframe>'


def load(run: str | os.PathLike[str]) -> Certificate:
    """Open the certificate of a finished run folder, whichever release made it."""
    path = user_path(run).absolute()
    verify_files(path, CERTIFICATE, LEDGER)
    stored = certificate_fields(path, read_json(path / CERTIFICATE))
    try:
        certificate = Certificate.model_validate(stored)
    except ValidationError as error:
        raise InputError(
            f"{path / CERTIFICATE} is not in a format that this version reads ({error.errors()[0]['loc']}). "
            "Upgrade latentcert."
        ) from None
    certificate._path = path
    return certificate
