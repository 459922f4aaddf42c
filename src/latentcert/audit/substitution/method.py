"""The substitution certificate's claims, and its stages in order."""

from collections.abc import Iterator

from latentcert.audit.cell import SHARED_GATES, Cell, Method
from latentcert.audit.figures import Stage
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.substitution.accuracy import accuracy, development
from latentcert.audit.substitution.agreement import agreement
from latentcert.audit.substitution.fit import Fit, check_fit
from latentcert.audit.verdicts import Rule
from latentcert.schema.base import Floats
from latentcert.schema.bundle import Bundle

_EVIDENCE, _RESPONSES = "test_evidence", "test_responses"


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    entities = {part: cell.bundle("loaded", part).tables["entities"] for part in cell.parts}
    cell.check_parts(
        {part: {"entities": table.height, "groups": table["group"].n_unique()} for part, table in entities.items()},
        {
            column: {part: table[column] for part, table in entities.items() if part != _RESPONSES}
            for column in ("entity", "group")
        },
    )
    fit = check_fit(cell)
    yield DEVELOPMENT, development(cell, fit, _thetas(cell, fit, "dev", cell.bundle("fitted"), "dev"))
    if _EVIDENCE not in entities:
        return
    same = entities[_RESPONSES].equals(entities[_EVIDENCE])
    cell.about("loaded", _RESPONSES).require(same, f"its entities are not those of {_EVIDENCE}")
    thetas = _thetas(cell, fit, _EVIDENCE, cell.bundle("scored", _EVIDENCE), "test")
    stage, distances = agreement(cell, fit, thetas)
    yield _EVIDENCE, stage
    yield _RESPONSES, accuracy(cell, fit, thetas, distances)


def _thetas(cell: Cell, fit: Fit, part: str, holder: Bundle, split: str) -> list[Floats]:
    if any(branch.own for branch in fit.branches):
        cell.findings.on_trust("The coordinates that the user's own regressors gave: they are scored as stored.")
    return [
        holder.arrays[f"own/{branch.number}/{split}"]
        if branch.own
        else fit.compiled(branch, cell.bundle("loaded", part))
        for branch in fit.branches
    ]


_FIRST = Method(
    rules={
        "development": Rule(DEVELOPMENT),
        "agreement": Rule(_EVIDENCE),
        "accuracy": Rule(_RESPONSES),
        "within_category": Rule(_RESPONSES),
        "substitution": Rule(_RESPONSES, parts=("agreement", "accuracy")),
    },
    sealed=(_EVIDENCE, _RESPONSES),
    gates=SHARED_GATES | {"development_nmmse": 1.0, "test_nmmse": 1.0, "agreement_ratio": 1.0},
    stages=_stages,
)

SUBSTITUTION = {1: _FIRST, 2: _FIRST}
"""By method version."""
