"""The rollout certificate's claims, and its stages in order."""

from collections.abc import Iterator

from latentcert.audit.cell import SHARED_GATES, Cell, Method
from latentcert.audit.figures import Stage
from latentcert.audit.forest import Forest
from latentcert.audit.held import TEST, Held, add_rehearsal
from latentcert.audit.informative import INFORMATIVE_GATES, informative
from latentcert.audit.ledger import DEVELOPMENT
from latentcert.audit.parts import check_forests
from latentcert.audit.rollout.claims import AVAILABLE, CHANGE, EFFECT, score
from latentcert.audit.rollout.fit import Fit, check_fit, has_model, has_readout
from latentcert.audit.rollout.rows import Rows
from latentcert.audit.state.gates import STATE_GATES
from latentcert.audit.state.last_action import last_action
from latentcert.audit.verdicts import Rule

_PARTS = (AVAILABLE, CHANGE, EFFECT)
_RULES = {"informative": Rule(DEVELOPMENT), **dict.fromkeys(_PARTS, Rule(TEST)), "rollout": Rule(TEST, parts=_PARTS)}


def _stages(cell: Cell) -> Iterator[tuple[str, Stage]]:
    parts = {name: _read_part(cell, name) for name in cell.parts}
    check_forests(cell, parts)
    train, dev = parts["train"], parts["dev"]
    if not _has_start(cell, train):
        raise cell.about("loaded", "train").fatal("has no window of `history` + `horizon` frames")
    with cell.about("fitted").reading():
        fit = check_fit(cell, train, dev)
    development = informative(cell, **fit.sizes)
    with cell.about("scored", DEVELOPMENT).reading():
        if cell.unseal == "never" and _has_start(cell, dev):
            add_rehearsal(_RULES, development, _score(cell, fit, Held.rehearsal(cell, parts)))
    yield DEVELOPMENT, development
    if TEST not in parts:
        return
    with cell.about("scored", TEST).reading():
        stage = _score(cell, fit, Held.test(cell, parts))
        if fit.probes and train.inputs is None:
            stage.caveats = last_action(stage, fit.probes, train, parts[TEST])
    yield TEST, stage


def _read_part(cell: Cell, name: str) -> Forest:
    here = cell.about("loaded", name)
    with here.reading():
        part = Forest(cell.bundle("loaded", name), [], roots_only=False)
        if not part.plain.all() or (part.parent[part.root] != -1).any():
            raise here.fatal("its observations are not plain trees")
    return part


def _has_start(cell: Cell, part: Forest) -> bool:
    return bool(part.depth.max(initial=0) >= cell.protocol["history"] + cell.protocol["horizon"] - 1)


def _score(cell: Cell, fit: Fit, held: Held) -> Stage:
    if has_model(cell):
        held.here.on_trust(
            "What the user's model predicted: its errors, readings, divergence and choices are scored as stored. "
            "Those under a start's own actions were recomputed for the 16 starts, at most, whose frames are stored."
        )
    if has_readout(cell):
        held.here.on_trust("What the user's readout returned: all its readings are scored as stored.")
    return score(Rows(cell, fit, held))


ROLLOUT = Method(_RULES, (TEST,), SHARED_GATES | INFORMATIVE_GATES | STATE_GATES, _stages)
