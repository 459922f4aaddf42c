"""Running the fitted executor and compilers on held-out entities, in float64, and scoring them entity by entity."""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
import torch

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.resampling import stream
from latentcert.execution.claims import ExecutionCell
from latentcert.execution.gaps import mean_present
from latentcert.execution.networks import (
    Likelihood,
    ProgramNetwork,
    Weights,
    build_executor,
    direct_responses,
    encode,
    execute_in_blocks,
    likelihood,
    nodes,
    posterior,
    standard_nodes,
    tensor,
    tensors,
)
from latentcert.execution.own_executor import OwnExecutor
from latentcert.execution.parts import (
    Script,
    as_patches,
    attribute_values,
    equality_classes,
    evidence_of,
    filled_evidence,
    is_sensed,
)
from latentcert.execution.readout_chart import ReadoutChart, stored_chart
from latentcert.execution.ridge_compiler import ridge_factors, ridge_state

SCORES = ("energy", "squared_error", "commutator_error")


@dataclass(frozen=True)
class FrozenExecutor:
    """The real executor, ours or the user's, set up to predict the responses to one script of words."""

    fitted: Bundle
    script: Script
    own: OwnExecutor | None
    record: dict[str, Array] = field(default_factory=dict)
    """What it was asked and answered, as evidence. Of a belief's nodes, only the means are kept."""

    def __call__(self, name: str, theta: Floats) -> Floats:
        """Predict standardised responses, θ (n, nodes, rank) → (n, nodes, width), and record them under `name`."""
        responses = execute_in_blocks(build_executor(self.fitted, self.script, self.own), theta)
        self.record.update({f"{name}/theta": theta.mean(axis=1), f"{name}/responses": responses.mean(axis=1)})
        return responses


class Compilers:
    """The fitted compilers, applied to the evidence of a part's entities."""

    def __init__(self, fitted: Bundle, part: Bundle) -> None:
        """Fill the gaps in each modality's evidence, and cut it into patches for a GRU."""
        self._fitted, self._evidence, self._sensed = fitted, filled_evidence(part, fitted), is_sensed(part)
        self._sequences = [tensor(each, dtype=torch.float64) for each in as_patches(self._evidence, fitted)]
        self._is_gru = [fitted.facts["compilers"][name] == "gru" for name in part.facts["modalities"]]
        self._known: dict[str, list[Likelihood]] = {}

    def _weights(self, name: str) -> Weights:
        """The weights of the named network, as float64 tensors."""
        return tensors(self._fitted.under(name), dtype=torch.float64)

    def likelihoods(self, kind: str) -> list[Likelihood]:
        """What each modality's compiler of this kind says of every entity's θ."""
        if kind not in self._known:
            self._known[kind] = [self._likelihood(kind, number) for number in range(len(self._evidence))]
        return list(self._known[kind])

    def _likelihood(self, kind: str, number: int) -> Likelihood:
        """What one modality's compiler says of every entity's θ. Of one that it never sensed, it says nothing."""
        # Equal evidence must give equal bits, whatever its row, so that it is executed once.
        _, first, index = np.unique(equality_classes(self._evidence[number]), return_index=True, return_inverse=True)
        if self._is_gru[number]:
            weights, rank = self._weights(f"{kind}/{number}"), self._fitted.facts["rank"]
            centre, information = likelihood(weights, kind, self._sequences[number][first], rank)
        else:
            factors = ridge_factors(self._fitted.under(f"ridge/{number}"), kind, self._evidence[number][first])
            centre, information = map(torch.from_numpy, factors)
        sensed = torch.from_numpy(self._sensed[number])[:, None]
        return Likelihood(centre[index] * sensed, information[index] * sensed[..., None])

    def nodes(self, kind: str, modalities: Sequence[int], swap: tuple[int, Array] | None = None) -> Floats:
        """The belief fused from these modalities, as points (entities, nodes, rank).

        `swap` is a modality, and for each entity the other entity from which it takes that evidence.
        """
        likelihoods = self.likelihoods(kind)
        if swap is not None:
            number, donors = swap
            likelihoods[number] = Likelihood(
                likelihoods[number].centre[donors], likelihoods[number].information[donors]
            )
        return nodes(kind, [likelihoods[number] for number in modalities], self._fitted.facts["corners"]).numpy()

    def trace(self, modalities: Sequence[int]) -> Floats:
        """Each entity's remaining uncertainty after these modalities: the trace of its posterior covariance."""
        likelihoods = self.likelihoods("full")
        return posterior([likelihoods[number] for number in modalities])[1].diagonal(dim1=1, dim2=2).sum(dim=1).numpy()

    def least_information(self) -> Floats:
        """For each entity, the least eigenvalue of the sensors' summed information, without the prior's."""
        total = torch.stack([each.information for each in self.likelihoods("full")]).sum(dim=0)
        return torch.linalg.eigvalsh(total)[:, 0].numpy()

    def states(self) -> list[Floats]:
        """Each modality's representation: the last state of its GRU, or what its ridge compiler makes of it."""
        return [
            encode(self._weights(f"full/{number}"), self._sequences[number]).numpy()
            if is_gru
            else ridge_state(self._fitted.under(f"ridge/{number}"), self._evidence[number])
            for number, is_gru in enumerate(self._is_gru)
        ]

    def direct(self, script: Script) -> Floats:
        """The responses to a script that the `direct` control predicts: (entities, width)."""
        facts = self._fitted.facts
        network = ProgramNetwork(script, facts["primitives"], facts["readout"], "cpu", torch.float64)
        return direct_responses(self._weights("direct"), network, self._sequences).numpy()


def oracle_rows(execute: FrozenExecutor, chart: ReadoutChart, part: Bundle, words: Sequence[str]) -> pl.DataFrame:
    """Tabulate each entity's squared error with its own θ (`oracle`), θ = 0 (`centre`) and the mean (`blind`)."""
    true = chart.responses(part, words)
    executed = execute("oracle", np.vstack([chart.coordinates(part), np.zeros(chart.rank)])[:, None])[:, 0]
    # About the largest, so that equal responses have a variance of exactly zero.
    shifted = true - np.nanmax(true, axis=0)
    errors = {
        "oracle": squared_error(executed[:-1], true),
        "centre": squared_error(executed[-1], true),
        "blind": squared_error(mean_present(shifted, 0), shifted),
    }
    return part.tables["entities"].select("entity", "group").with_columns(**errors).fill_nan(None)


def representations(fitted: Bundle, part: Bundle) -> dict[str, Floats]:
    """The compilers' states for a part's entities: each modality's, and all of them `together`."""
    states = Compilers(fitted, part).states()
    each = {f"modality.{name}": state for name, state in zip(part.facts["modalities"], states, strict=True)}
    return each | {"together": np.hstack(states)}


@dataclass
class Comparison:
    """Executes and scores each belief and each control on one part: the rows of the paper's table 4."""

    cell: ExecutionCell
    part: Bundle
    executor: FrozenExecutor

    def __post_init__(self) -> None:
        """Apply the compilers to the part's evidence, and read its true responses."""
        fitted, self._modalities = self.executor.fitted, self.part.facts["modalities"]
        self._entities = self.part.tables["entities"].select("entity", "group")
        self._compilers = Compilers(fitted, self.part)
        self._every = range(len(self._modalities))
        self.true = stored_chart(fitted).responses(self.part, self.executor.script.words)

    @property
    def beliefs(self) -> list[str]:
        """The names of the rows that need only the full compilers: the prior, each modality, and `fused`."""
        return ["prior", *(f"modality.{name}" for name in self._modalities), "fused"]

    @property
    def swaps(self) -> list[str]:
        """The names of the rows in which a sensor's evidence is another entity's: any, or one of the same session."""
        sensors = self._modalities if "session" in self.part.tables["entities"].columns else []
        return ["wrong", *(f"session.{name}" for name in sensors)]

    def rows(self, names: Sequence[str]) -> pl.DataFrame:
        """Tabulate the three scores of the named rows for each entity, with null where it has none."""
        frames = []
        for name in names:
            if name == "wrong":
                scores = mean_present(np.array([self._swapped("wrong", sensor) for sensor in self._modalities]), 0)
            elif name in self.swaps:
                scores = self._swapped(*name.split(".", 1))
            else:
                scores = self._scores(self._responses(name))
            columns = [pl.Series(score, values, nan_to_null=True) for score, values in zip(SCORES, scores, strict=True)]
            frames.append(self._entities.with_columns(pl.lit(name).alias("row"), *columns))
        return pl.concat(frames)

    def information(self) -> pl.DataFrame:
        """Tabulate each entity's posterior traces, least fused information, and true squared commutator."""
        traces = {f"trace.modality.{name}": self._compilers.trace([n]) for n, name in enumerate(self._modalities)}
        columns = traces | {
            "trace.fused": self._compilers.trace(self._every),
            "least_information": self._compilers.least_information(),
            "commutator": self._commutator_error(np.zeros_like(self.true)),
        }
        return self._entities.with_columns(pl.Series(name, v, nan_to_null=True) for name, v in columns.items())

    def factors(self) -> dict[str, Array]:
        """Each modality's information matrices (entities, rank, rank), under their stored names."""
        each = zip(self._modalities, self._compilers.likelihoods("full"), strict=True)
        return {f"modality.{name}/information": factor.information.numpy() for name, factor in each}

    def _responses(self, name: str) -> Floats:
        """Execute a row's belief: (entities, nodes, width). The prior, which all share, has one entity."""
        if name == "direct":
            responses = self.executor.record["direct/responses"] = self._compilers.direct(self.executor.script)
            return responses[:, None]
        if name == "prior":
            theta = standard_nodes(self.executor.fitted.facts["rank"], self.executor.fitted.facts["corners"])[None]
        elif name.startswith("modality."):
            theta = self._compilers.nodes("full", [self._modalities.index(name.removeprefix("modality."))])
        else:
            theta = self._compilers.nodes("full" if name == "fused" else name, self._every)
        return self.executor(name, theta)

    def _scores(self, responses: Floats) -> Floats:
        """The energy score, squared error and commutator error of predicted responses: (3, entities)."""
        count = responses.shape[1]
        mean = responses.mean(axis=1)
        energy = energy_score(responses, np.full(count, 1 / count), self.true)
        return np.array([energy, squared_error(mean, self.true), self._commutator_error(mean)])

    def _commutator_error(self, predicted: Floats) -> Floats:
        """Each entity's mean squared error in the effect of order, or NaN without reversed words."""
        missed = self.executor.script.commutators(predicted - self.true)
        return np.full(len(self.true), np.nan) if missed is None else mean_present(np.square(missed))

    def _swapped(self, kind: str, name: str) -> Floats:
        """The scores with one modality's evidence from a donor, of the kind "wrong" or "session". NaN without one."""
        number, entities = self._modalities.index(name), self.part.tables["entities"]
        if kind == "session":
            alike = entities["session"].rank("dense").cast(pl.Float64).to_numpy()
        else:
            alike = equality_classes(attribute_values(entities, self.cell.protocol.match_on))
        chosen = donors(entities, evidence_of(self.part)[number], alike, stream(self.cell.seed, kind, name))
        responses = self.executor(f"{kind}.{name}", self._compilers.nodes("full", self._every, (number, chosen)))
        self.executor.record[f"{kind}.{name}/donors"] = chosen
        return np.where(chosen >= 0, self._scores(responses), np.nan)


def squared_error(predicted: Floats, true: Floats) -> Floats:
    """The mean squared difference along the last axis, over the true values that were not lost."""
    return mean_present(np.square(predicted - true))


def energy_score(nodes: Floats, weights: Floats, observed: Floats) -> Floats:
    """Energy score of a finite distribution, per √dimension. Lower is better.

    Σ_s w_s ‖x_s − y‖ − ½ Σ_st w_s w_t ‖x_s − x_t‖. The distribution is the forecast itself, so no "fair"
    correction for sampling applies. Distances come from differences, so a common offset changes nothing.

    nodes (..., m, d), weights (m,), observed (..., d) → (...). A dimension in which NaN is observed is left out.
    """
    held = ~np.isnan(observed)
    if not held.all():
        nodes, observed = nodes * held[..., None, :], np.where(held, observed, 0.0)

    def mean_distance(point: Floats) -> Floats:
        """The weighted mean distance from the nodes to a point."""
        return np.linalg.norm(nodes - point[..., None, :], axis=-1) @ weights

    spread = sum(weight * mean_distance(nodes[..., node, :]) for node, weight in enumerate(weights))
    return (mean_distance(observed) - spread / 2) / np.sqrt(np.where(held.any(axis=-1), held.sum(axis=-1), np.nan))


def donors(entities: pl.DataFrame, measured: Floats, alike: Array, rng: np.random.Generator) -> Array:
    """Draw a wrong entity for each: of another group, equal in `alike`, with other evidence. −1 if there is none.

    An entity that the sensor never measured neither gives nor takes.
    """
    sequences, sensed = equality_classes(measured), np.array([not np.isnan(each).all() for each in measured])
    groups = entities["group"].rank("dense").to_numpy()
    chosen = np.full(entities.height, -1)
    for entity, draw in enumerate(rng.random(entities.height)):
        fitting = (alike == alike[entity]) & (sequences != sequences[entity]) & (groups != groups[entity])
        fitting &= sensed & sensed[entity]
        if len(candidates := np.flatnonzero(fitting)):
            chosen[entity] = candidates[int(draw * len(candidates))]
    return chosen
