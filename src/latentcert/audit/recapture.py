"""Runs a sample of the stored prompts and patches through the language model again."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import polars as pl
from scipy.special import softmax

from latentcert.audit.cell import Cell
from latentcert.audit.findings import Findings
from latentcert.audit.folder import json_digest
from latentcert.audit.forest import stored_subspace
from latentcert.audit.frozen import cell_study
from latentcert.audit.ridge import stored_map, take
from latentcert.checks.arrays import Floats, Json
from latentcert.errors import InputError, missing_extra

if TYPE_CHECKING:
    from latentcert.audit.forward import PlainModel


_COMMIT = re.compile(r"[0-9a-f]{40}")
# The part that was patched, the event whose bundle has the tables, and how their names begin.
_PATCHES = (
    ("dev", ("fitted", ""), "patches/"),
    ("dev", ("scored", "development"), "dev/patches/"),
    ("test", ("scored", "test"), "patches/"),
)


def run_again(cells: list[Cell], frozen: Json, count: int, name: str | None, device: str, findings: Findings) -> None:
    """Runs `count` random prompts, and as many patches, through each of the study's models, and compares them."""
    by_model: dict[str, list[Cell]] = {}
    for cell in filter(has_model, cells):
        by_model.setdefault(json_digest(_settings(cell)), []).append(cell)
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
        model = PlainModel(*locate_model(members[0], frozen, name), _settings(members[0]), device)
        for cell in members:
            _sites(model, cell)
        parts = {cell.events["loaded", part]["path"]: (cell, part) for cell in members for part in cell.parts}
        sizes = [_observations(*each).height for each in parts.values()]
        for place, row in _sample(sizes, count, random):
            _prompt(model, *list(parts.values())[place], row)
        tables = [
            (cell, part, key.removeprefix(prefix), cell.about(*event), table)
            for cell in members
            for part, event, prefix in _PATCHES
            if event in cell.events
            for key, table in cell.bundle(*event).tables.items()
            if key.startswith(prefix)
        ]
        for place, row in _sample([table.height for *_, table in tables], count, random):
            cell, part, site, here, table = tables[place]
            _patch(model, cell, part, site, table.row(row, named=True), here)
    findings.on_trust("The model's hashes: recapture knows the model by its outputs on the sample.")


def recorded_revision(cell: Cell, frozen: Json) -> str:
    """The revision that the provenance gives for a cell's model: a commit, or `local`. Empty if it does not say."""
    sources = (cell_study(frozen["study"], settings)["source"] for settings in frozen["settings"])
    asked = [(source.get("model"), source.get("revision")) for source in sources]
    distinct = list(dict.fromkeys(asked))
    # The provenance of a sweep lists each different revision once, in the order of the cells.
    recorded = str(cell.folder.json("provenance.json").get("revision")).split("; ")
    if len(recorded) == 1:
        return recorded[0]
    return recorded[distinct.index(asked[cell.number])] if len(recorded) == len(distinct) else ""


def locate_model(cell: Cell, frozen: Json, given: str | None) -> tuple[str, str | None]:
    """The folder or hub name of a cell's model, or the one `given` in its place, and the revision to load."""
    source = cell_study(frozen["study"], frozen["settings"][cell.number])["source"]
    address = os.path.expanduser(given or source["model"])  # noqa: PTH111 (a hub name is no path)
    asked, recorded = source.get("revision"), recorded_revision(cell, frozen)
    if given is None and recorded == "local" and not Path(address).is_dir():
        raise InputError(
            f'The run used a local model, of which it holds only the folder\'s name, "{address}". There is no such '
            "folder here. Say where the model is with --model."
        )
    # A branch may have moved on since the run, but another repository need not have the run's commit.
    pinned = given in (None, source["model"]) and _COMMIT.fullmatch(recorded) and not _COMMIT.fullmatch(asked or "")
    return address, recorded if pinned else asked


def has_model(cell: Cell) -> bool:
    """Whether a cell's representations came from a language model that latentcert ran."""
    return isinstance(cell.identity["inputs"].get("model"), dict)


def _settings(cell: Cell) -> dict[str, Json]:
    """A cell's frozen hashes and settings of its language model."""
    return {"date": cell.identity["source"].get("date")} | cell.identity["inputs"]["model"]


def _sample(sizes: list[int], count: int, random: np.random.Generator) -> list[tuple[int, int]]:
    """Draws rows at random from tables of these sizes. Each is given as its table's place and its own."""
    starts = np.cumsum([0, *sizes])
    drawn = np.sort(random.choice(starts[-1], min(count, starts[-1]), replace=False))
    places = np.searchsorted(starts, drawn, side="right") - 1
    return list(zip(places.tolist(), (drawn - starts[places]).tolist(), strict=True))


def _observations(cell: Cell, part: str) -> pl.DataFrame:
    """The table of observations of one of a cell's parts."""
    return cell.bundle("loaded", part).tables["observations"]


def _logit_slack(model: "PlainModel", logits: Floats) -> float:
    """How far another device or order of sums could move these logits."""
    return model.tolerance * max(np.abs(logits[np.isfinite(logits)]).max(), 1.0)


def _sites(model: "PlainModel", cell: Cell) -> None:
    """Checks that no site of the study was left out, which for "all" only the model can tell."""
    asked = cell.identity["source"].get("sites")
    if names := set([asked] if isinstance(asked, str) else asked or []):
        every = {f"h{number + 1}" for number in range(len(model.blocks))} if "all" in names else set()
        stored = cell.bundle("loaded", "train").facts["sites"]
        cell.about("loaded", "train").equal("the set of sites", sorted(stored), sorted(names - {"all"} | every))


def _prompt(model: "PlainModel", cell: Cell, part: str, row: int) -> None:
    """Runs one stored prompt again, and compares its activations and its answers' logits."""
    bundle, stored = cell.bundle("loaded", part), _observations(cell, part).row(row, named=True)
    here = cell.about("loaded", part).about(f'the prompt "{stored["id"]}"')
    sites, logits = model.run(stored, bundle.facts["sites"])
    with here.verifying("Prompts run again through a plain forward pass: {}."):
        for site, found in sites.items():
            kept = bundle.arrays[f"site/{site}"][row]
            gap = np.linalg.norm(kept - found) / (np.linalg.norm(found) or 1.0) if kept.shape == found.shape else np.inf
            here.require(gap <= model.tolerance, f"site {site} differs from the model's by a relative {gap:.2g}")
        if bundle.facts.get("answers"):
            tokens, slack = model.tokens.answers(stored["text"], bundle.facts["answers"]), _logit_slack(model, logits)
            gap = np.abs(bundle.arrays["answer_logits"][row] - logits[tokens]).max()
            here.require(gap <= slack, f"an answer's logit differs from the model's by {gap:.2g}")
            if stored.get("answer_mass") is not None:
                mass = softmax(logits)[tokens].sum()
                same = abs(stored["answer_mass"] - mass) <= np.expm1(2 * slack) * mass + 1e-30
                here.require(same, f"answer_mass is {stored['answer_mass']}, but the model gives {mass}")


def _donors(cell: Cell, part: str, site: str, patch: dict[str, Json]) -> dict[str, Floats]:
    """The vector that each donor of a stored patch writes at the site."""
    fitted, target = cell.bundle("fitted"), _observations(cell, part).row(patch["target_row"], named=True)
    rows = np.array([patch[f"{name}_row"] for name in ("source", "target", "wrong")])
    whole, subspace = take(cell.bundle("loaded", part).arrays[f"site/{site}"], rows), stored_subspace(fitted, site)
    points = subspace.coordinates(whole) if subspace else whole
    donors = {"target": points[1], "wrong": points[2]}
    components = [target[name] for name in sorted(target) if name.startswith("action_")]
    word, inputs = (["all"], np.array([components])) if components else ([target["action"]], None)
    maps = {entry["kind"]: entry for entry in fitted.facts["sites"][site]["maps"] if entry["word"] == word}
    for donor, kind in (("map", "action"), ("translation", "translation")):
        if patch.get(donor) is not None:
            # Only a scored action has a translation. For any other, both donors are the start itself.
            scored = "translation" in maps
            donors[donor] = stored_map(maps[kind], fitted.arrays)(points[:1], inputs)[0] if scored else points[0]
    return {name: subspace.patched(whole[0], donor) for name, donor in donors.items()} if subspace else donors


def _patch(model: "PlainModel", cell: Cell, part: str, site: str, patch: dict[str, Json], here: Findings) -> None:
    """Runs one stored patch again with each donor, and compares its margins and flips."""
    source, target = (_observations(cell, part).row(patch[key], named=True) for key in ("source_row", "target_row"))
    here, answers = here.about(f'the patch of "{target["id"]}" at {site}'), cell.bundle("loaded", part).facts["answers"]
    tokens = model.tokens.answers(source["text"], answers)
    before, after = answers.index(source["answer"]), answers.index(target["answer"])
    with here.verifying("Patches run again, with each donor: {}."):
        for donor, vector in _donors(cell, part, site, patch).items():
            logits = model.run(source, [site], vector)[1]
            scores, slack = logits[tokens], 2 * _logit_slack(model, logits)
            margin, lead = scores[after] - scores[before], scores[after] - np.delete(scores, after).max()
            same = abs(patch[donor] - margin) <= slack
            here.require(same, f"the margin with the donor {donor} is {patch[donor]}, but the model gives {margin}")
            if (flip := f"flip_{donor}") in patch:
                same = abs(lead) <= slack or patch[flip] == (lead > 0)
                here.require(same, f"{flip} is {patch[flip]}, but the model puts the target's answer {lead:.3g} ahead")
