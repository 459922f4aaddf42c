"""`informative`: does the representation vary, and move, by more than rounding?"""

from latentcert.claims.checks import check
from latentcert.closure.claims.shared import Judged
from latentcert.closure.scales import Scales
from latentcert.closure.settings import ClosureCell

_LARGEST_RATIO = 1e18


def informative_checks(cell: ClosureCell, scales: Scales) -> Judged:
    sizes = {
        "spread": (
            scales.spread,
            "The sources differ by no more than rounding. Check the site, and the dtype",
        ),
        "displacement": (
            scales.displacement,
            "Steps move the representation by no more than rounding. Check the site, and the dtype",
        ),
    }
    ratios = {
        name: min(size / scales.rounding, _LARGEST_RATIO) if scales.rounding else 0.0
        for name, (size, _) in sizes.items()
    }
    checks = [
        check(f"{name}_over_rounding", ratios[name], ">", cell.gates.rounding_ratio, origin="ours", fails=fails)
        for name, (_, fails) in sizes.items()
    ]
    return checks, {
        "chart.rank": scales.source_rank,
        "displacement.rms": scales.displacement,
        "displacement.rounding": scales.rounding,
    }
