"""The substitution certificate's claims, fit and stages."""

from dataclasses import replace

from latentcert.claims.verdicts import DEVELOPMENT, Rule
from latentcert.method.contract import Method
from latentcert.substitution.calibration import TRIALS
from latentcert.substitution.fitting import fit
from latentcert.substitution.scoring import entity_losses, score_development, score_evidence, score_responses
from latentcert.substitution.settings import SubstitutionCell, SubstitutionGates, SubstitutionProtocol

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
        "Two sensors of one entity agree better than those of two entities, and than either does with the population.",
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


def _describe(cell: SubstitutionCell) -> str:
    protocol, gates = cell.protocol, cell.gates
    ridge = "chosen by leaving out one training group at a time" if protocol.ridge == "auto" else f"{protocol.ridge:g}"
    return (
        f"We tested substitution with latentcert. The training entities' standardised {protocol.response} responses "
        f"gave a basis of rank at most {protocol.basis_rank} and a chart of rank at most {protocol.chart_rank}, "
        "which were then frozen. For each modality and each of two disjoint panels "
        f"({len(protocol.panel_queries)} queries in all), a linear-kernel ridge compiler (penalty {ridge}) was fitted "
        "from that evidence to the chart, with no matching loss and no entity identifier. All figures were taken on "
        "the queries outside both panels. Every branch had to reach a development NMMSE under "
        f"{gates.development_nmmse:g} before the test evidence was opened. Agreement required the same-entity "
        "distance between modalities to be under both the wrong-entity and the population distances, and was "
        "recorded before the test responses were opened. Accuracy required every branch to have a test NMMSE under "
        f"{gates.test_nmmse:g} and to beat the population's response (one-sided sign-flip test over groups, "
        f"p ≤ {gates.alpha:g})."
    )


_FIRST = Method(
    protocol_type=SubstitutionProtocol,
    gates_type=SubstitutionGates,
    rules=RULES,
    sealed=("test_evidence", "test_responses"),
    fit=fit,
    stages={DEVELOPMENT: score_development, "test_evidence": score_evidence, "test_responses": score_responses},
    losses=entity_losses,
    trials=TRIALS,
    key_metrics=("nmmse.*", "distance.same", "distance.wrong", "distance.population"),
    describe=_describe,
    limits=(
        "It holds for this apparatus, these queries and entities like those held out.",
        "The sensors are shown to agree on what the low-rank chart keeps, and to beat the population. "
        "That is not to say that they are equally accurate, or accurate enough for a given task.",
        "Knowing only an entity's category can pass the headline; within_category tells that case apart.",
    ),
)

VERSIONS = {1: _FIRST, 2: replace(_FIRST, reads=frozenset({"sampled_answers", "plain_features"}))}
