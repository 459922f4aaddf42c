"""`informative`: does the representation vary, and move, by more than rounding?"""

from latentcert.claims.checks import ChecksAndMetrics, check
from latentcert.claims.verdicts import DEVELOPMENT, Rule
from latentcert.dynamics.gates import StateGates
from latentcert.schema.claim import Check

INFORMATIVE = Rule(
    "informative",
    "Does the representation vary, and move, by more than rounding?",
    "Starts vary, and steps move them, by more than the rounding noise.",
    DEVELOPMENT,
)
_LARGEST_RATIO = 1e18


def informative_checks(gates: StateGates, spread: float, displacement: float, rounding: float) -> ChecksAndMetrics:
    def over_rounding(name: str, size: float, what: str) -> Check:
        ratio = min(size / rounding, _LARGEST_RATIO) if rounding else 0.0
        fails = f"{what} by no more than rounding"
        return check(
            f"{name}_over_rounding",
            ratio,
            ">",
            gates.rounding_ratio,
            origin="ours",
            measure=f"{name} ÷ rounding",
            fails=fails,
            advice="Check the site, and the dtype.",
        )

    checks = [
        over_rounding("spread", spread, "The starts differ"),
        over_rounding("displacement", displacement, "Steps move the representation"),
    ]
    return checks, {"displacement.rms": displacement, "displacement.rounding": rounding}
