"""What a certificate says of the subspace that it ran in."""

from latentcert.claims.checks import ChecksAndMetrics, check
from latentcert.closure.settings import ClosureCell
from latentcert.closure.sites import SiteFit
from latentcert.numerics.digits import number

_NONE = "No part of the representation is closed: affine maps predict no direction from itself and its like"
_ADVICE = "Try another site or more steps of the rarest action, and bring columns of very different sizes to one scale."


def subspace_checks(fit: SiteFit) -> ChecksAndMetrics:
    """For `informative`."""
    if fit.subspace is None:
        return [], {}
    made = check(
        "subspace_rank",
        fit.subspace.rank,
        ">=",
        1,
        origin="ours",
        measure="closed dimensions",
        fails=_NONE,
        advice=_ADVICE,
    )
    return [made], {"subspace.rank": fit.subspace.rank, "subspace.variance": fit.subspace_variance}


def described(fit: SiteFit) -> str:
    assert fit.subspace is not None and fit.subspace_variance is not None
    return (
        f"{fit.subspace.rank} of {len(fit.subspace.reader)} dimensions, which account for "
        f"{number(100 * fit.subspace_variance, 2)}% of the variance"
    )


def subspace_caveat(cell: ClosureCell, fit: SiteFit) -> dict[str, str]:
    if fit.subspace is None:
        return {}
    how = "found on the training rows" if cell.protocol.subspace == "closed" else "that the study gave"
    return {
        "subspace": f"The claims are about a subspace {how} ({described(fit)}), and not about the whole representation."
    }
