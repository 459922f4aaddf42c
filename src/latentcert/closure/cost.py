"""What a closure study is expected to cost."""

from collections.abc import Mapping, Sequence

from latentcert.method.contract import Cost


def closure_cost(counts: Mapping[str, Mapping[str, int]], widths: Sequence[int]) -> Cost:
    """Of fitting and scoring. The constants were measured on two cores."""
    rows = sum(count["observations"] for count in counts.values())
    seconds = 1.0 + sum(rows * (2e-5 + width * (1e-7 + 4e-10 * min(rows, width))) for width in widths)
    maps = sum(240.0 * width * min(rows / 8, width) for width in widths)
    return Cost(seconds, 4e8 + 500.0 * rows + maps, maps + rows * (60.0 + 4 * sum(widths)))
