"""`informative`: does the representation vary, and move, by more than rounding?"""

from latentcert.claims.checks import ChecksAndMetrics, check
from latentcert.closure.scales import Scales
from latentcert.closure.settings import ClosureCell
from latentcert.schema.claim import Check

_LARGEST_RATIO = 1e18


def informative_checks(cell: ClosureCell, scales: Scales) -> ChecksAndMetrics:
    def over_rounding(name: str, size: float, what: str) -> Check:
        ratio = min(size / scales.rounding, _LARGEST_RATIO) if scales.rounding else 0.0
        fails = f"{what} by no more than rounding. Check the site, and the dtype"
        return check(f"{name}_over_rounding", ratio, ">", cell.gates.rounding_ratio, origin="ours", fails=fails)

    checks = [
        over_rounding("spread", scales.spread, "The starts differ"),
        over_rounding("displacement", scales.displacement, "Steps move the representation"),
    ]
    return checks, {
        "chart.rank": scales.source_rank,
        "displacement.rms": scales.displacement,
        "displacement.rounding": scales.rounding,
    }
