"""Runs a sample of the stored prompts and patches through the model again."""

import os
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from scipy.special import softmax

from latentcert.audit.blocks import take
from latentcert.audit.cell import Cell
from latentcert.audit.digests import json_digest
from latentcert.audit.findings import Findings
from latentcert.audit.frozen import cell_study
from latentcert.audit.maps import stored_map
from latentcert.schema.base import Floats, Json
from latentcert.schema.errors import missing_extra

if TYPE_CHECKING:
    from latentcert.audit.forward import PlainModel

_PATCHES = {"dev": ("fitted", ""), "test": ("scored", "test")}


def has_model(cell: Cell) -> bool:
    return isinstance(cell.identity["inputs"].get("model"), dict)


def run_again(cells: list[Cell], frozen: Json, count: int, name: str | None, device: str, findings: Findings) -> None:
    """`count` prompts and as many patches, for each of the study's models."""
    by_model: dict[str, list[Cell]] = {}
    for cell in filter(has_model, cells):
        by_model.setdefault(json_digest(cell.identity["inputs"]["model"]), []).append(cell)
    if not by_model:
        findings.on_trust("Recapture: this study ran no language model, so there is nothing to run again.")
        return
    try:
        from latentcert.audit.forward import PlainModel
    except ImportError:
        raise missing_extra("lm", "Recapture") from None
    # Unseeded, so that whoever made the run cannot know which rows will be looked at.
    random = np.random.default_rng()
    for members in by_model.values():
        source = cell_study(frozen["study"], frozen["settings"][members[0].number])["source"]
        settings = members[0].identity["inputs"]["model"]
        address = os.path.expanduser(name or source["model"])  # noqa: PTH111 (a hub name is no path)
        model = PlainModel(address, source.get("revision"), settings, device)
        parts = {cell.events["loaded", part]["path"]: (cell, part) for cell in members for part in cell.parts}
        sizes = [_observations(*each).height for each in parts.values()]
        for place, row in _sample(sizes, count, random):
            _prompt(model, *list(parts.values())[place], row)
        tables = [
            (cell, part, key.removeprefix("patches/"), table)
            for cell in members
            for part, event in _PATCHES.items()
            if event in cell.events
            for key, table in cell.bundle(*event).tables.items()
            if key.startswith("patches/")
        ]
        for place, row in _sample([table.height for *_, table in tables], count, random):
            cell, part, site, table = tables[place]
            _patch(model, cell, part, site, table.row(row, named=True))
    findings.on_trust("The model's hashes: recapture knows the model by its outputs on the sample.")


def _sample(sizes: list[int], count: int, random: np.random.Generator) -> list[tuple[int, int]]:
    """Rows drawn evenly from several tables, each as its table's place and its own."""
    starts = np.cumsum([0, *sizes])
    drawn = np.sort(random.choice(starts[-1], min(count, starts[-1]), replace=False))
    places = np.searchsorted(starts, drawn, side="right") - 1
    return list(zip(places.tolist(), (drawn - starts[places]).tolist(), strict=True))


def _observations(cell: Cell, part: str) -> pl.DataFrame:
    return cell.bundle("loaded", part).tables["observations"]


def _logit_slack(model: "PlainModel", logits: Floats) -> float:
    return model.tolerance * max(np.abs(logits[np.isfinite(logits)]).max(), 1.0)


def _prompt(model: "PlainModel", cell: Cell, part: str, row: int) -> None:
    bundle, stored = cell.bundle("loaded", part), _observations(cell, part).row(row, named=True)
    here = cell.about("loaded", part).about(f'the prompt "{stored["id"]}"')
    sites, logits = model.run(stored["text"], bundle.facts["sites"])
    with here.verifying("Prompts run again through a plain forward pass: {}."):
        for site, found in sites.items():
            kept = bundle.arrays[f"site/{site}"][row]
            gap = np.linalg.norm(kept - found) / np.linalg.norm(found) if kept.shape == found.shape else np.inf
            here.require(gap <= model.tolerance, f"site {site} differs from the model's by a relative {gap:.2g}")
        if bundle.facts.get("answers"):
            tokens, slack = model.answer_tokens(stored["text"], bundle.facts["answers"]), _logit_slack(model, logits)
            gap = np.abs(bundle.arrays["answer_logits"][row] - logits[tokens]).max()
            here.require(gap <= slack, f"an answer's logit differs from the model's by {gap:.2g}")
            if stored.get("answer_mass") is not None:
                mass = softmax(logits)[tokens].sum()
                same = abs(stored["answer_mass"] - mass) <= np.expm1(2 * slack) * mass + 1e-30
                here.require(same, f"answer_mass is {stored['answer_mass']}, but the model gives {mass}")


def _patch(model: "PlainModel", cell: Cell, part: str, site: str, patch: dict[str, Json]) -> None:
    bundle, fitted = cell.bundle("loaded", part), cell.bundle("fitted")
    source, target = (_observations(cell, part).row(patch[key], named=True) for key in ("source_row", "target_row"))
    here = cell.about(*_PATCHES[part]).about(f'the patch of "{target["id"]}" at {site}')
    rows = np.array([patch[f"{name}_row"] for name in ("source", "target", "wrong")])
    points = take(bundle.arrays[f"site/{site}"], rows)
    donors = {"target": points[1], "wrong": points[2]}
    components = [target[name] for name in sorted(target) if name.startswith("action_")]
    word, inputs = (["all"], np.array([components])) if components else ([target["action"]], None)
    for entry in fitted.facts["sites"][site]["maps"]:
        donor = {"action": "map", "translation": "translation"}.get(entry["kind"])
        if donor and entry["word"] == word and patch.get(donor) is not None:
            donors[donor] = stored_map(entry, fitted.arrays)(points[:1], inputs)[0]
    before, after = model.answer_tokens(source["text"], [source["answer"], target["answer"]])
    with here.verifying("Patches run again, with each donor: {}."):
        for donor, vector in donors.items():
            logits = model.run(source["text"], [site], vector)[1]
            margin = logits[after] - logits[before]
            same = abs(patch[donor] - margin) <= 2 * _logit_slack(model, logits)
            here.require(same, f"the margin with the donor {donor} is {patch[donor]}, but the model gives {margin}")
