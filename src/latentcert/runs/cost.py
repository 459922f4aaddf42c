"""What a plan is expected to cost, and whether it fits."""

from latentcert.runs.plan import Plan
from latentcert.work.limits import MEMORY_SETTING, memory_bound, size_text
from latentcert.work.progress import duration


def cost_line(plan: Plan) -> str:
    costs = [cell.inventory.cost for cell in plan.cells]
    sources = [cell.source for cell in plan.cells]
    seconds = type(sources[0]).preparing_seconds(sources) + sum(cost.seconds for cost in costs)
    return (
        f"Expected with one worker, nothing cached and your own code aside: about {duration(seconds)}, "
        f"{size_text(max(cost.memory_bytes for cost in costs))} of memory a worker, and "
        f"{size_text(sum(cost.disk_bytes for cost in costs))} of disk."
    )


def too_large(plan: Plan, workers: int) -> str | None:
    """Why the study would not fit in this machine's memory, and what to cut."""
    costs = sorted((cell.inventory.cost for cell in plan.cells), key=lambda cost: -cost.memory_bytes)[:workers]
    needed, bound = sum(cost.memory_bytes for cost in costs), memory_bound()
    if needed <= bound:
        return None
    cut = "Use fewer workers" if costs[0].memory_bytes <= bound else costs[0].cut
    return (
        f"This study needs about {size_text(needed)} of memory, and there is {size_text(bound)}. {cut}, or set "
        f"{MEMORY_SETTING}=inf to try all the same."
    )
