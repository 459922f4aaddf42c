"""What a plan is expected to cost."""

from latentcert.runs.plan import Plan
from latentcert.work.progress import duration


def _size(count: float) -> str:
    return f"{count / 1e9:.1f} GB" if count >= 1e9 else f"{max(count / 1e6, 1):.0f} MB"


def cost_line(plan: Plan) -> str:
    costs = [cell.inventory.cost for cell in plan.cells]
    sources = [cell.source for cell in plan.cells]
    seconds = type(sources[0]).preparing_seconds(sources) + sum(cost.seconds for cost in costs)
    return (
        f"Expected on two cores, with nothing cached and diagnostics aside: about "
        f"{duration(seconds)}, {_size(max(cost.memory_bytes for cost in costs))} of memory "
        f"a worker, and {_size(sum(cost.disk_bytes for cost in costs))} of disk."
    )
