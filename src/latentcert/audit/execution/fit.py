"""Refits what is closed-form in an execution fit, and checks its choice of a checkpoint."""

import numpy as np

from latentcert.audit.axes import check_axes, check_standardiser
from latentcert.audit.cell import Cell
from latentcert.audit.execution.responses import readouts, responses
from latentcert.audit.figures import Near, Stage
from latentcert.audit.findings import Findings
from latentcert.audit.tables import close
from latentcert.checks.arrays import Bundle, Floats


def check_fit(cell: Cell, stage: Stage) -> None:
    train, fitted, here = cell.bundle("loaded", "train"), cell.bundle("fitted"), cell.about("fitted")
    protocol, arrays, words = cell.protocol, fitted.arrays, cell.protocol["fit_words"]
    own = cell.identity["inputs"].get("executor") is not None
    every_word = words + protocol["dev_words"] + protocol["test_words"]
    with here.verifying("Response charts and standardisers refitted from train: {}."):
        expected = {
            "fit_words": words,
            "executor": "own" if own else protocol["executor"],
            "primitives": sorted({name for word in every_word for name in word.split()}),
            "readout": max(train.arrays[f"scored/{word}"].sum() for word in words),
            "rank": arrays["chart/axes"].shape[1],
        }
        for fact, value in expected.items():
            here.equal(f"the fact {fact}", fitted.facts[fact], value)
        here.equal("the fact history", fitted.facts.get("history", 1), protocol.get("history", 1))
        check_standardiser("readout", np.concatenate(readouts(train, words)), arrays, here, flat=1)
        profiles = responses(fitted, train, words)
        scores = check_axes("chart", profiles, protocol["chart_rank"], arrays, here)
        here.require(
            close(arrays["chart/scales"], scores.std(axis=0), relative=1e-7), "chart/scales is not the refit's"
        )
        _check_steps(train, words, fitted, here)
        for number, name in enumerate(train.facts["modalities"] if fitted.facts["compilers"] else []):
            _check_evidence(f"evidence/{number}", train.arrays[f"evidence/{name}"].astype(np.float64), fitted, here)
    centred = profiles - arrays["chart/mean"]
    missed = np.linalg.norm(centred - scores @ arrays["chart/axes"].T)
    stage.measure("chart.residual", Near(missed / np.linalg.norm(centred), 1e-12))


def _check_steps(train: Bundle, words: list[str], fitted: Bundle, here: Findings) -> None:
    arrays = fitted.arrays
    observed = [train.arrays[f"observed/{word}"].astype(np.float64) for word in words]
    current = np.concatenate([np.concatenate(each[:, :-1]) for each in observed])
    check_standardiser("state", current, arrays, here, flat=1)
    check_standardiser("action", np.concatenate([train.arrays[f"actions/{word}"] for word in words]), arrays, here, 1)
    changes = np.concatenate([np.concatenate(np.diff(each, axis=1)) for each in observed]) * arrays["state/gain"]
    spread, size = changes.std(axis=0), np.abs(current).max(axis=0)
    flat = (spread <= 1e-11 * size * arrays["state/gain"]) & (arrays["state/spread"] == 1)
    here.require(close(arrays["state/spread"], np.where(flat, 1, spread)), "state/spread is not the refit's")
    start = np.mean([each[:, 0] for each in observed], axis=(0, 1))
    here.require(close(arrays["state/start"], start, 1e-12 * size), "state/start is not the refit's")


def _check_evidence(name: str, evidence: Floats, fitted: Bundle, here: Findings) -> None:
    mean, gain, size = fitted.arrays[f"{name}/mean"], fitted.arrays[f"{name}/gain"], np.abs(evidence).max(axis=(0, 1))
    here.require(close(mean, evidence.mean(axis=0), 1e-12 * size), f"{name}/mean is not the refit's")
    deviation = (evidence - mean).std(axis=(0, 1))
    flat = (deviation <= 1e-11 * size) & (gain == 0)
    same = close(gain, np.where(flat, 0, 1 / deviation), np.where(flat, 0, 1e-14 * size / deviation**2))
    here.require(same, f"{name}/gain is not the refit's")


def check_checkpoint(cell: Cell, stage: Stage) -> None:
    """That the kept executor is the first best of those recorded, and scores on dev as recorded."""
    facts, here = cell.bundle("fitted").facts, cell.about("fitted")
    if facts["executor"] == "own":
        here.on_trust("What the user's executor returned: it is scored as stored, at recomputed coordinates.")
        return
    here.on_trust("The training of the networks, and the scores of checkpoints whose weights were not kept.")
    updates, nmse = min(facts["checkpoints"], key=lambda each: np.inf if each[1] is None else each[1])
    here.equal("the executor's checkpoint", facts["updates"], updates)
    here.equal("the last checkpoint", facts["checkpoints"][-1][0], cell.protocol["executor_updates"])
    found = stage.metrics.get("oracle.nmse.dev")
    same = nmse is found if nmse is None or found is None else abs(nmse - found) <= 1e-6 * found
    here.require(same, f"the kept checkpoint's dev NMSE is {nmse}, recomputed as {found}")
    stage.measure("executor.updates", updates)
