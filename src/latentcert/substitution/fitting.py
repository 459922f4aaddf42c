"""Fitting the chart, and then each compiler from its own evidence alone."""

import numpy as np

from latentcert.method.contract import Parts
from latentcert.numerics.charts import Standardiser
from latentcert.schema.base import Floats
from latentcert.schema.bundle import Bundle
from latentcert.substitution.compilers import Branch, compiler_arrays, fit_compiler
from latentcert.substitution.folds import fold_parts, joined_fits
from latentcert.substitution.live_model import Regressors
from latentcert.substitution.model import ResponseChart, chart_arrays
from latentcert.substitution.settings import SubstitutionCell, SubstitutionProtocol
from latentcert.work.scheduler import Scheduler


def branches(part: Bundle) -> list[Branch]:
    return [(modality, panel) for modality in part.facts["modalities"] for panel in (0, 1)]


def evidence(part: Bundle, protocol: SubstitutionProtocol, branch: Branch) -> Floats:
    """One panel's features, side by side: (entities, d)."""
    modality, panel = branch
    first = len((protocol.panels or [[]])[0])
    measured = part.arrays[f"evidence/{modality}"]
    if measured.shape[1] == 1:  # One embedding for each entity serves as both panels.
        return np.asarray(measured[:, 0])
    return (measured[:, first:] if panel else measured[:, :first]).reshape(len(measured), -1)


def fit(cell: SubstitutionCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    folds = cell.protocol.folds
    return joined_fits([fit_fold(cell, each) for each in fold_parts(parts, folds)], folds)


def fit_fold(cell: SubstitutionCell, parts: Parts) -> Bundle:
    train, protocol = parts["train"], cell.protocol
    chart, coordinates = ResponseChart.of(train.arrays["responses"], protocol.basis_rank, protocol.chart_rank)
    groups = train.tables["entities"]["group"].rank("dense").to_numpy()
    arrays = chart_arrays(chart) | {"coordinates": coordinates}
    compilers = []
    for number, branch in enumerate(branches(train)):
        features = evidence(train, protocol, branch)
        compiler, ridge = fit_compiler(features, coordinates, groups, protocol.ridge)
        arrays |= compiler_arrays(number, compiler)
        own = isinstance(cell.live_model, Regressors) and cell.live_model.covers(branch[0])
        compilers.append({"modality": branch[0], "panel": branch[1], "ridge": ridge, "own": own})
        if own:
            arrays[f"own/{number}/dev"] = own_coordinates(cell, train, parts["dev"], branch, coordinates)
    return Bundle(arrays, facts={"compilers": compilers})


def own_coordinates(cell: SubstitutionCell, train: Bundle, held: Bundle, branch: Branch, coordinates: Floats) -> Floats:
    """What the user's regressor, fitted on `train` alone, makes of a part's evidence."""
    standardiser = Standardiser.of(features := evidence(train, cell.protocol, branch))
    new = standardiser(evidence(held, cell.protocol, branch))
    return cell.live_model.predict(branch[0], standardiser(features), coordinates, new, cell.seed)
