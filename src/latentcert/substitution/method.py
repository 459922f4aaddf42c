"""The substitution certificate's claims, fit and stages."""

from dataclasses import replace
from functools import partial

from latentcert.checks.verdicts import DEVELOPMENT, Rule
from latentcert.method import Method
from latentcert.substitution import second
from latentcert.substitution.calibration import TRIALS
from latentcert.substitution.figures import queries
from latentcert.substitution.fitting import fit
from latentcert.substitution.scoring import STAGES, entity_losses
from latentcert.substitution.settings import (
    Regressors,
    SubstitutionCell,
    SubstitutionGates,
    SubstitutionProtocol,
    as_list,
)

RULES = (
    Rule(
        "development",
        "Does every branch predict development entities better than the population does?",
        "Every branch predicts the development responses better than the population's response.",
        DEVELOPMENT,
    ),
    Rule(
        "agreement",
        "Do two sensors of one unseen entity imply the same responses?",
        "Two sensors of one entity agree better than those of two entities, and than they do with the population.",
        "test_evidence",
    ),
    Rule(
        "accuracy",
        "Are the implied responses the measured ones?",
        "Every branch beats the population's response on unseen entities.",
        "test_responses",
    ),
    Rule(
        "within_category",
        "Do the sensors tell entities of one category apart?",
        "Decoded responses fit their own entity better than others of its category.",
        "test_responses",
    ),
    Rule(
        "substitution",
        "Can one sensor stand in for another, on entities and queries that neither has seen?",
        "Sensors fitted apart agree on unseen entities, and what they agree on is accurate.",
        "test_responses",
        parts=("agreement", "accuracy"),
    ),
)


_SECOND_RULES = (
    *RULES[:-1],
    replace(
        RULES[-1],
        holds="Sensors fitted apart agree on unseen entities, and each predicts them better than the population does.",
    ),
)


def _compilers(cell: SubstitutionCell) -> str:
    protocol = cell.protocol
    ridge = "chosen by leaving out one training group at a time" if protocol.ridge == "auto" else f"{protocol.ridge:g}"
    fitted = f"a linear-kernel ridge compiler (penalty {ridge})"
    if not isinstance(cell.live_model, Regressors):
        return fitted
    return (
        f"a compiler of our own ({cell.live_model.description()}; {fitted} for any other modality, and for reference)"
    )


def _repeats(repeats: int | list[int] | None) -> str:
    *others, last = as_list(repeats)
    return (
        f"the mean of those present of repeats {', '.join(map(str, others))} and {last}" if others else f"repeat {last}"
    )


def _describe(cell: SubstitutionCell) -> str:
    protocol, gates = cell.protocol, cell.gates
    scored = f"{len(protocol.bridge)} fixed queries" if protocol.bridge else "the queries"
    folds, before = "", " before the test evidence was opened"
    recorded = ", and was recorded before the test responses were opened"
    if protocol.folds:
        before = recorded = ""
        folds = (
            f" All of this was cross-fitted: groups were dealt into {protocol.folds} folds, each of which was the test "
            "split once, with the next as the development split. Every fold was fitted before any was scored, and "
            "each check pooled all entities' held-out losses. Every entity was open to some fit."
        )
    return (
        "The training entities' standardised "
        f"{protocol.response} responses ({_repeats(protocol.response_repeat)}) gave a basis of rank at most "
        f"{protocol.basis_rank} and a chart of rank at most {protocol.chart_rank}, which were then frozen. For each "
        f"modality and each of two disjoint panels ({len(protocol.panel_queries)} queries in all, from "
        f"{_repeats(protocol.evidence_repeat)}), {_compilers(cell)} was fitted from that evidence to the chart, with "
        f"no matching loss and no entity identifier. All figures were taken on {scored} outside both panels. Every "
        f"branch had to reach a development NMMSE under {gates.development_nmmse:g}{before}. Agreement required the "
        f"same-entity distance between modalities to be under {gates.agreement_ratio:g} times both the wrong-entity "
        f"and the population distances{recorded}. Accuracy required every branch to have a test NMMSE under "
        f"{gates.test_nmmse:g} and to beat the population's response (one-sided sign-flip test over groups, "
        f"p ≤ {gates.alpha:g}).{folds}"
    )


_FIRST = Method(
    protocol_type=SubstitutionProtocol,
    gates_type=SubstitutionGates,
    rules=RULES,
    sealed=("test_evidence", "test_responses"),
    fit=fit,
    stages=STAGES,
    losses=entity_losses,
    trials=TRIALS,
    key_metrics=(
        "nmmse.dev.*",
        "nmmse.test.*[01]",
        "nmmse.category_mean",
        "distance.same",
        "distance.wrong",
        "distance.population",
    ),
    describe=_describe,
    tests="substitution (Tan et al., arXiv:2608.19492)",
    predictions=lambda opened: opened.earlier["test_responses"].tables["errors"],
    limits=(
        "It holds for this apparatus, these queries and entities like those held out.",
        "The sensors are shown to agree on what the low-rank chart keeps, and to beat the population. "
        "That is not to say that they are equally accurate, or accurate enough for a given task.",
        "Knowing only an entity's category can pass the headline; within_category tells that case apart.",
    ),
)

_SECOND = replace(
    _FIRST,
    rules=_SECOND_RULES,
    stages={
        DEVELOPMENT: second.score_development,
        "test_evidence": second.score_evidence,
        "test_responses": partial(second.score_responses, _SECOND_RULES),
    },
    diagnostics={"queries": queries},
    cheap=("queries",),
)

METHOD = _SECOND
