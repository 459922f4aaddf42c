"""Running the fitted networks on held-out entities, in float64, and scoring their predictions entity by entity."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np
import polars as pl
import torch

from latentcert.checks.arrays import Array, Bundle, Floats
from latentcert.checks.resampling import stream
from latentcert.execution.checks import (
    ExecutionCell,
)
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
from latentcert.execution.parts import (
    Evidence,
    Script,
    as_patches,
    attribute_values,
    equality_classes,
    evidence_of,
)
from latentcert.execution.readout_chart import ReadoutChart, stored_chart
from latentcert.execution.settings import OwnStep

SCORES = ("energy", "squared_error", "commutator_error")


@dataclass(frozen=True)
class FrozenExecutor:
    """The real executor, ours or the user's, set up to predict the responses to one script of words."""

    fitted: Bundle
    script: Script
    own: OwnStep | None
    record: dict[str, Array] = field(default_factory=dict)
    """What a user's own executor was asked and answered, which an audit cannot make again."""

    def __call__(self, name: str, theta: Floats) -> Floats:
        """Predict standardised responses, θ (..., rank) → (..., width). A user's are recorded under `name`."""
        responses = execute_in_blocks(build_executor(self.fitted, self.script, self.own), theta)
        if self.own is not None:
            self.record.update({f"{name}/theta": theta, f"{name}/responses": responses})
        return responses


class Compilers:
    """The trained compilers, applied to the evidence of some entities."""

    def __init__(self, fitted: Bundle, evidence: Evidence) -> None:
        """Take the weights from a fitted bundle, and each modality's evidence as patches."""
        self._fitted, self._sequences = fitted, [tensor(each, dtype=torch.float64) for each in evidence]

    def _weights(self, name: str) -> Weights:
        """The weights of the named network, as float64 tensors."""
        return tensors(self._fitted.under(name), dtype=torch.float64)

    def likelihoods(self, kind: str) -> list[Likelihood]:
        """What each modality's compiler of this kind says of every entity's θ."""
        rank, likelihoods = self._fitted.facts["rank"], []
        for number, sequences in enumerate(self._sequences):
            # Equal evidence must give equal bits, whatever its row, so that it is executed once.
            distinct, index = torch.unique(sequences, dim=0, return_inverse=True)
            each = likelihood(self._weights(f"{kind}/{number}"), kind, distinct, rank)
            likelihoods.append(Likelihood(each.centre[index], each.information[index]))
        return likelihoods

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
        return nodes(kind, [likelihoods[number] for number in modalities]).numpy()

    def trace(self, modalities: Sequence[int]) -> Floats:
        """Each entity's remaining uncertainty after these modalities: the trace of its posterior covariance."""
        likelihoods = self.likelihoods("full")
        return posterior([likelihoods[number] for number in modalities])[1].diagonal(dim1=1, dim2=2).sum(dim=1).numpy()

    def least_information(self) -> Floats:
        """For each entity, the least eigenvalue of the sensors' summed information, without the prior's."""
        total = torch.stack([each.information for each in self.likelihoods("full")]).sum(dim=0)
        return torch.linalg.eigvalsh(total)[:, 0].numpy()

    def states(self) -> list[Floats]:
        """Each modality's representation: the last state of its compiler's GRU."""
        return [encode(self._weights(f"full/{n}"), each).numpy() for n, each in enumerate(self._sequences)]

    def direct(self, script: Script) -> Floats:
        """The responses to a script that the `direct` control predicts: (entities, width)."""
        facts = self._fitted.facts
        network = ProgramNetwork(script, facts["primitives"], facts["readout"], "cpu", torch.float64)
        return direct_responses(self._weights("direct"), network, self._sequences).numpy()


def oracle_rows(execute: FrozenExecutor, chart: ReadoutChart, part: Bundle, words: Sequence[str]) -> pl.DataFrame:
    """Tabulate each entity's squared error with its own θ (`oracle`), θ = 0 (`centre`) and the mean (`blind`)."""
    true = chart.responses(part, words)
    executed = execute("oracle", np.vstack([chart.coordinates(part), np.zeros(chart.rank)]))
    # About the first entity, so that equal responses have a variance of exactly zero.
    shifted = true - true[0]
    errors = {
        "oracle": squared_error(executed[:-1], true),
        "centre": squared_error(executed[-1], true),
        "blind": squared_error(shifted.mean(axis=0), shifted),
    }
    return part.tables["entities"].select("entity", "group").with_columns(**errors)


def representations(fitted: Bundle, part: Bundle) -> dict[str, Floats]:
    """The compilers' GRU states for a part's entities: each modality's, and all of them `together`."""
    states = Compilers(fitted, as_patches(evidence_of(part), fitted)).states()
    each = {f"modality.{name}": state for name, state in zip(part.facts["modalities"], states, strict=True)}
    return each | {"together": np.hstack(states)}


@dataclass
class Comparison:
    """Executes and scores each belief and each control on one part: the rows of the paper's table 4."""

    cell: ExecutionCell
    part: Bundle
    executor: FrozenExecutor
    means: dict[str, Floats] = field(default_factory=dict)
    """The mean response of each row scored so far, for the figures."""

    def __post_init__(self) -> None:
        """Apply the compilers to the part's evidence, and read its true responses."""
        fitted, self._modalities = self.executor.fitted, self.part.facts["modalities"]
        self._entities = self.part.tables["entities"].select("entity", "group")
        self._compilers = Compilers(fitted, as_patches(evidence_of(self.part), fitted))
        self._every = range(len(self._modalities))
        self.true = stored_chart(fitted).responses(self.part, self.executor.script.words)

    @property
    def beliefs(self) -> list[str]:
        """The names of the rows that need only the full compilers: the prior, each modality, and `fused`."""
        return ["prior", *(f"modality.{name}" for name in self._modalities), "fused"]

    def rows(self, names: Sequence[str]) -> pl.DataFrame:
        """Tabulate the three scores of the named rows for each entity, with null where it has none."""
        frames = []
        for name in names:
            scores = self._wrong() if name == "wrong" else self._scores(name, self._responses(name))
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

    def _responses(self, name: str) -> Floats:
        """Execute a row's belief: (entities, nodes, width). The prior, which all share, has one entity."""
        if name == "direct":
            return self._compilers.direct(self.executor.script)[:, None]
        if name == "prior":
            theta = standard_nodes(self.executor.fitted.facts["rank"])[None]
        elif name.startswith("modality."):
            theta = self._compilers.nodes("full", [self._modalities.index(name.removeprefix("modality."))])
        else:
            theta = self._compilers.nodes("full" if name == "fused" else name, self._every)
        return self.executor(name, theta)

    def _scores(self, name: str, responses: Floats) -> Floats:
        """The energy score, squared error and commutator error of predicted responses: (3, entities)."""
        count = responses.shape[1]
        mean = self.means[name] = np.broadcast_to(responses.mean(axis=1), self.true.shape)
        energy = energy_score(responses, np.full(count, 1 / count), self.true)
        return np.array([energy, squared_error(mean, self.true), self._commutator_error(mean)])

    def _commutator_error(self, predicted: Floats) -> Floats:
        """Each entity's mean squared error in the effect of order, or NaN without reversed words."""
        missed = self.executor.script.commutators(predicted - self.true)
        return np.full(len(self.true), np.nan) if missed is None else np.square(missed).mean(axis=1)

    def _swaps(self) -> Iterator[tuple[Floats, Array]]:
        """For each modality, yield the scores with its evidence from a wrong entity, and which entities had one."""
        entities, match_on = self.part.tables["entities"], self.cell.protocol.match_on
        for number, (name, measured) in enumerate(zip(self._modalities, evidence_of(self.part), strict=True)):
            chosen = donors(entities, measured, match_on, stream(self.cell.seed, "wrong", name))
            theta = self._compilers.nodes("full", self._every, (number, chosen))
            yield self._scores(f"wrong.{name}", self.executor(f"wrong.{name}", theta)), chosen >= 0

    def _wrong(self) -> Floats:
        """The scores of the control `wrong`: the mean over the modalities for which an entity has a donor."""
        scores, valid = map(np.array, zip(*self._swaps(), strict=True))
        counts = valid.sum(axis=0)
        return np.where(counts > 0, (scores * valid[:, None]).sum(axis=0) / np.maximum(counts, 1), np.nan)


def squared_error(predicted: Floats, true: Floats) -> Floats:
    """The mean squared difference along the last axis."""
    return np.square(predicted - true).mean(axis=-1)


def energy_score(nodes: Floats, weights: Floats, observed: Floats) -> Floats:
    """Energy score of a finite distribution, per √dimension. Lower is better.

    Σ_s w_s ‖x_s − y‖ − ½ Σ_st w_s w_t ‖x_s − x_t‖. The distribution is the forecast itself, so no "fair"
    correction for sampling applies. Distances come from differences, so a common offset changes nothing.

    nodes (..., m, d), weights (m,), observed (..., d) → (...)
    """

    def mean_distance(point: Floats) -> Floats:
        """The weighted mean distance from the nodes to a point."""
        return np.linalg.norm(nodes - point[..., None, :], axis=-1) @ weights

    spread = sum(weight * mean_distance(nodes[..., node, :]) for node, weight in enumerate(weights))
    return (mean_distance(observed) - spread / 2) / np.sqrt(nodes.shape[-1])


def donors(entities: pl.DataFrame, measured: Floats, match_on: Sequence[str], rng: np.random.Generator) -> Array:
    """Draw a wrong entity for each: of another group, equal on `match_on`, with other evidence. −1 if there is none."""
    matched, sequences = equality_classes(attribute_values(entities, match_on)), equality_classes(measured)
    groups = entities["group"].rank("dense").to_numpy()
    chosen = np.full(entities.height, -1)
    for entity, draw in enumerate(rng.random(entities.height)):
        fitting = (matched == matched[entity]) & (sequences != sequences[entity]) & (groups != groups[entity])
        if len(candidates := np.flatnonzero(fitting)):
            chosen[entity] = candidates[int(draw * len(candidates))]
    return chosen
