"""Fitting each site's scales, maps and probes on `train`, and choosing the primary site on `dev`."""

from collections.abc import Collection, Mapping
from dataclasses import replace
from statistics import fmean

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array, Bundle, Floats, rms
from latentcert.checks.check import all_pass
from latentcert.checks.neighbours import median_spacing
from latentcert.checks.resampling import evenly_spaced, stable_hash, stream
from latentcert.checks.ridge import Ridge
from latentcert.checks.spectrum import Matrix, Moments, Spectrum
from latentcert.errors import IntegrityError
from latentcert.inputs.forest import MOST_STATES, Forest, Moves, Word, all_rows, lengths, take
from latentcert.method import Parts
from latentcert.trajectories.closure.algebra import Algebra
from latentcert.trajectories.closure.evidence import Endpoints, SiteEvaluation, SiteEvidence, endpoints_for
from latentcert.trajectories.closure.language import best_scaffold, causal_checks, patch_rows
from latentcert.trajectories.closure.level import is_readable, level_checks
from latentcert.trajectories.closure.maps import STILL, ErrorMetric, MapFitter, Sample
from latentcert.trajectories.closure.probing import Probes
from latentcert.trajectories.closure.settings import Bounds, ClosureCell
from latentcert.trajectories.closure.sharing import HELD_OUT, with_held_out, with_shared_parts
from latentcert.trajectories.closure.sites import Fitted, Maps, Scales, SiteFit
from latentcert.trajectories.closure.subspace import ProjectedForest, Subspace, closed_subspace, require_directions
from latentcert.trajectories.probes import Labelled
from latentcert.workers.scheduler import Scheduler

MOST_WALKS = 2_000
"""The most `dev` walks of one length on which the probe that reads predictions is chosen."""
_JITTER = 0.05
"""An action is idle if it changes each number of the state by at most this share of the RMS change of all steps."""
_REPEAT_SHARE = 0.1
"""The repeat radius, as a share of the spacing of the training starts."""
_COPY_SHARE, _COPY_GAP = 0.03, 4
"""Starts within this share of a step are near copies, if all others lie this many times as far away."""


def fit(cell: ClosureCell, parts: Parts, scheduler: Scheduler) -> Bundle:
    """Fit every site on `train` and `dev`, choose the primary one, and return it all as a stored `Fitted`."""
    whole = forests(cell, parts, {})["train"]
    idle = idle_actions(whole)
    subspaces = _subspaces(cell, whole, idle, scheduler)
    opened = forests(cell, parts, subspaces)
    train, dev = opened["train"], opened["dev"]
    labels, scaffold = _labels(train, dev), best_scaffold(dev if len(dev) else train)
    sites: dict[str, SiteFit] = {}
    predictions: dict[str, Array] = {}
    for site in scheduler.counting(train.sites, "Fitting sites"):
        maps = fit_site(cell, train, dev, site, scaffold, idle)
        if subspace := subspaces.get(site):
            share, rounding = subspace.sizes(whole, site)
            scales = replace(maps.scales, rounding=rounding)
            maps = replace(maps, scales=scales, subspace=subspace, subspace_variance=share)
        # A user's predictor always comes with its site named.
        endpoints = endpoints_for(maps, dev, cell.live_model) if site == cell.protocol.site else Endpoints(maps)
        sites[site] = _with_probes(endpoints, train, dev, site, cell.seed)
        predictions |= endpoints.recordings()
    primary, patches = _primary_site(cell, train, dev, sites, labels, scheduler)
    sites[primary] = with_held_out(cell, sites[primary], train, dev, primary)
    model, directions = train.bundle.facts["model"], cell.arrays.get("subspace")
    return Fitted(primary, sites, labels, scaffold, model, patches, predictions, directions).to_bundle()


def forests(cell: ClosureCell, parts: Parts, subspaces: Mapping[str, Subspace]) -> dict[str, ProjectedForest]:
    """Each stored part as a forest, seen through the sites' subspaces. Refuses parts from different weights."""
    if len({part.facts["model"] for part in parts.values()}) > 1:
        raise IntegrityError(
            "The parts come from different weights, as when a run resumes on another device with its cache gone. "
            "Use a new --out folder."
        )
    return {name: ProjectedForest(part, cell.protocol.sources == "roots", subspaces) for name, part in parts.items()}


def require_widths(cell: ClosureCell, widths: Mapping[str, int]) -> None:
    """Refuse a study whose given subspace does not suit sites of these widths."""
    if "subspace" in cell.arrays:
        require_directions(cell.arrays["subspace"], widths)


def idle_actions(train: Forest) -> list[str]:
    """The actions whose training steps change no label of the state, and no number by more than its jitter."""
    state = train.fitted_state(np.flatnonzero(train.ordinary))
    if state is None:
        return []
    states = state.encode(train.table)
    losses = {action: state.losses(states[m.start], states[m.target]) for action, m in train.steps().items()}
    jitter = _JITTER**2 * np.vstack(list(losses.values())).mean(axis=0) * [v.labels is None for v in state]
    return [action for action, each in losses.items() if (each.mean(axis=0) <= jitter).all()]


def _subspaces(cell: ClosureCell, train: Forest, idle: list[str], scheduler: Scheduler) -> dict[str, Subspace]:
    """Each site's subspace, found or given as the protocol asks. Empty if whole sites are tested."""
    if cell.protocol.subspace == "whole":
        return {}
    if cell.protocol.subspace == "closed":
        sites = scheduler.counting(train.sites, "Finding subspaces")
        return {site: closed_subspace(train, site, idle, cell.gates.subspace_unexplained) for site in sites}
    require_widths(cell, {site: train.at(site).shape[1] for site in train.sites})
    return dict.fromkeys(train.sites, Subspace.spanned_by(cell.arrays["subspace"]))


def _labels(train: Forest, dev: Forest) -> list[str]:
    """The sorted state labels of `train` and `dev`. Empty if the state has numbers, or too many labels for a table."""
    if train.label is None or dev.label is None:
        return []
    labels = sorted({*train.label.unique(), *dev.label.unique()})
    return labels if len(labels) <= MOST_STATES else []


def fit_site(
    cell: ClosureCell,
    train: Forest,
    dev: Forest,
    site: str,
    scaffold: str | None,
    idle: Collection[str],
    direct: bool = True,
) -> SiteFit:
    """Fit one site's scales, action maps and control maps, but not its probes. `idle` actions are not scored."""
    array = train.at(site)
    steps = train.steps()
    moved = {action: lengths(array, moves) for action, moves in steps.items()}
    displacement = rms(np.concatenate(list(moved.values())))
    left_out = _left_out(idle, moved, STILL * displacement)
    scored = {action: moves for action, moves in steps.items() if action not in left_out}
    pooled = Moves.joined(list((scored or steps).values()))
    means = {action: Matrix.of(array, moves.target).mean() for action, moves in (scored or steps).items()}
    centre = Matrix.of(np.stack(list(means.values()))).mean(np.array([len(steps[action]) for action in means]))
    variance = Matrix.of(array, pooled.target).scatter(centre)
    metric = ErrorMetric(cell.protocol.error, STILL * displacement, variance, cell.gates.least_step)

    fitter, starts = MapFitter(array, cell.protocol, metric, cell.seed), np.unique(pooled.start)
    ridges = {action: fitter.ridge(moves, action) for action, moves in steps.items()}
    blind = fitter.blind_ridge(pooled, [ridges[action] for action in scored or steps])
    spectrum = blind.spectrum if len(starts) == len(pooled) else fitter.spectrum(starts)
    assert isinstance(spectrum, Spectrum)
    spread = float(np.sqrt(spectrum.values.sum() / len(starts)))
    norm = float(np.hypot(spread, np.linalg.norm(spectrum.mean)))
    scales = Scales(
        norm=norm,
        spread=spread,
        displacement=displacement,
        rounding=train.rounding(site, norm),
        variance=metric.variance,
        repeat_radius=_repeat_radius(array, starts, train.units[starts], displacement),
        source_rank=spectrum.rank,
        least_share=metric.least_share,
        step_sizes={action: rms(each) for action, each in moved.items()},
    )
    fitted = SiteFit(
        scales,
        left_out,
        _step_maps(cell, fitter, train, dev, site, {a: moved[a] for a in scored}, ridges, blind)
        | _longer_maps(cell, fitter, train, dev, site, scored if direct else (), scaffold),
        means if scored else {},
        starts=(starts, spectrum),
    )
    return with_shared_parts(cell, fitted, train, dev, site)


def fit_steps(cell: ClosureCell, train: Forest, dev: Forest, site: str, idle: Collection[str]) -> SiteFit:
    """Fit one site's maps of single steps, and its probes, as `fit` does. It saves the cost of the direct maps."""
    maps = fit_site(cell, train, dev, site, None, idle, direct=False)
    return _with_probes(Endpoints(maps), train, dev, site, cell.seed)


def _left_out(idle: Collection[str], moved: dict[str, Floats], floor: float) -> dict[str, str]:
    """Why each unscored action is left out: it is idle, or none of its steps moves as far as `floor`."""
    reasons = {}
    for action in moved:
        if action in idle:
            reasons[action] = "never changes the state"
        elif not np.any((moved[action] >= floor) & (moved[action] > 0)):
            reasons[action] = "moves no training row"
    return reasons


def _repeat_radius(array: Array, starts: Array, units: Array, displacement: float) -> float:
    """How near a known start a test start must lie to count as the same one."""
    return max(_REPEAT_SHARE * _spacing(array, starts, units, displacement), STILL * displacement)


def _spacing(array: Array, starts: Array, units: Array, displacement: float) -> float:
    """The median distance from a training start to the nearest in another unit, passing over near copies.

    Near copies inside `train` would shrink that to their jitter, and hide the same copies in `test`. They show as tight
    clumps with a gap around them, which starts that are merely dense do not have.
    """
    spacing, clump = median_spacing(array, starts, units, Bounds.spacing_starts), _COPY_SHARE * displacement
    if spacing >= clump:
        return spacing
    between_clumps = median_spacing(array, starts, units, Bounds.spacing_starts, clump)
    return between_clumps if between_clumps > _COPY_GAP * clump else spacing


def _step_maps(
    cell: ClosureCell,
    fitter: MapFitter,
    train: Forest,
    dev: Forest,
    site: str,
    scored: Mapping[str, Floats],
    ridges: Mapping[str, Ridge],
    blind: Ridge,
) -> Maps:
    """Fit each action's map, and the random, translation and shared controls.

    `scored` has the lengths of each scored action's steps.
    """
    steps, dev_steps = train.steps(), dev.steps()
    maps: Maps = {kind: {} for kind in ("action", "random", "translation", "shared", HELD_OUT)}
    for action, moves in steps.items():
        size = rms(scored[action]) if action in scored else None
        held = _dev_sample(dev, site, dev_steps.get(action))
        chosen = maps["action"][action,] = fitter.select(moves, held, ridge=ridges[action], size=size)
        if action in scored and chosen.penalty is not None:
            order = stream(cell.seed, "random-map", action).permutation(len(moves))
            random = maps["random"][action,] = fitter.refit(moves, chosen.penalty, chosen.rank, order)
            maps["translation"][action,] = fitter.translation(moves, random.displacement.bias)
    if len(scored) > 1 or (scored and train.inputs is not None):
        pooled, size = Moves(all_rows(map(steps.__getitem__, scored), 1)), rms(np.concatenate(list(scored.values())))
        maps["shared"][()] = fitter.select(pooled, _dev_sample(dev, site, *map(dev_steps.get, scored)), "", blind, size)
    return maps


def _longer_maps(
    cell: ClosureCell,
    fitter: MapFitter,
    train: Forest,
    dev: Forest,
    site: str,
    scored: Collection[str],
    scaffold: str | None,
) -> Maps:
    """Fit the direct maps of pairs of actions, and the maps of the prompts that undo an action."""
    dev_paths, dev_undoing = dev.paths(), dev.undoing(scaffold)
    paths = {word: moves for word, moves in train.paths().items() if all(action in scored for action in word)}
    # A seeded sample and not the commonest pairs, since the errors weigh all pairs alike.
    sampled = set(sorted(paths, key=lambda word: stable_hash(cell.seed, "pair", *word))[: Bounds.pairs])
    return {
        "direct": {
            word: fitter.select(moves, _dev_sample(dev, site, dev_paths.get(word)), "|".join(word))
            for word, moves in paths.items()
            if word in sampled
        },
        "undo": {
            (action,): fitter.select(moves, _dev_sample(dev, site, dev_undoing.get(action)), action)
            for action, moves in train.undoing(scaffold).items()
        },
    }


def _dev_sample(dev: Forest, site: str, *each: Moves | None) -> Sample | None:
    """Some `dev` walks, joined, with the site's array. None if there are no walks."""
    present = [moves for moves in each if moves is not None]
    return (dev.at(site), Moves.joined(present)) if present else None


def _with_probes(endpoints: Endpoints, train: Forest, dev: Forest, site: str, seed: int) -> SiteFit:
    """The site's fit with probes of the state added, if there is a state.

    `endpoints` predicts the `dev` walks on which the probe that reads predictions is chosen.
    """
    fitted, rows = replace(endpoints.fit, starts=None), np.flatnonzero(train.ordinary)
    if (state := train.fitted_state(rows)) is None:
        return fitted
    walks = _true_and_predicted(endpoints, dev, site, state.encode(dev.table))
    moments = _moments_around(train.at(site), rows, *endpoints.fit.starts) if endpoints.fit.starts else None
    return replace(fitted, probes=Probes.of(state, train, dev, site, walks, seed, moments))


def _moments_around(array: Array, rows: Array, starts: Array, spectrum: Spectrum) -> Moments | None:
    """The moments of some rows, reading only those that are not among `starts`, whose spectrum this is.

    None if the spectrum has dropped a direction, which may count among all the rows.
    """
    if spectrum.rank < array.shape[1]:
        return None
    others = Matrix.of(array, np.setdiff1d(rows, starts, assume_unique=True))
    return Moments.joined([spectrum.moments(), Moments.of(others)])


def _true_and_predicted(endpoints: Endpoints, dev: Forest, site: str, states: Floats) -> list[Labelled]:
    """The natural and the predicted endpoints of some `dev` walks, each with the true end states.

    A probe chosen on natural ones alone would misread a good prediction that lies slightly off the data.
    """
    samples, array = [], dev.at(site)
    for length, use, walks in ((1, "one_step", dev.walks(1)), (2, "two_step", dev.paths())):
        sample = sampled_walks(endpoints.fit, dev, walks, length)
        ends = [endpoints.observed(take(array, moves.start), word, moves, use) for word, moves in sample.items()]
        if predicted := [end for end in ends if end is not None]:
            targets = all_rows(sample.values(), length)[:, -1]
            samples += [
                (Matrix.of(array, targets), states[targets]),
                (Matrix.of(np.vstack(predicted)), states[targets]),
            ]
    return samples


def sampled_walks(fit: SiteFit, forest: Forest, walks: dict[Word, Moves], length: int) -> dict[Word, Moves]:
    """An even sample of the scored actions' walks. A live predictor's answers on `dev` are recorded in this order."""
    scored = set(fit.scored)
    rows = all_rows((moves for word, moves in walks.items() if set(word) <= scored), length)
    return forest.by_word(rows[evenly_spaced(len(rows), MOST_WALKS)])


def _primary_site(
    cell: ClosureCell,
    train: Forest,
    dev: ProjectedForest,
    sites: dict[str, SiteFit],
    labels: list[str],
    scheduler: Scheduler,
) -> tuple[str, dict[str, pl.DataFrame]]:
    """Choose the site that the claims are about, and return it with the `dev` patches that were tried.

    It is the earliest site that holds the state and is used; else that of the best probe; else that of the best maps.
    """
    if cell.protocol.site or len(sites) == 1:
        return cell.protocol.site or next(iter(sites)), {}
    patches, scores = {}, {}
    for site, fitted in sites.items():
        evaluation = SiteEvaluation(site, fitted, Endpoints(fitted), Algebra(cell.protocol, {}), labels, (train,), dev)
        tables = {} if (probed := evaluation.probe_rows()) is None else {"probe": probed}
        checks, metrics = level_checks(SiteEvidence(cell, evaluation, tables), every_stratum=False)
        if (score := metrics.get("probe.accuracy")) is not None:
            scores[site] = score
        rows = patch_rows(cell, dev, site, None, scheduler) if is_readable(checks) else None
        if rows is not None:
            patches[site] = rows.select(pl.exclude("^flip_.*$"))  # Flips gate nothing, so they are not stored.
            if all_pass(causal_checks(cell, rows)[0]):
                return site, patches
    if not scores:
        errors = {
            site: [min(m.dev_errors) for m in fit.maps["action"].values() if m.dev_errors]
            for site, fit in sites.items()
        }
        scores = {site: -fmean(each) for site, each in errors.items() if each}
    return max(scores or sites, key=lambda site: scores.get(site, 0.0)), patches
