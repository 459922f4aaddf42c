"""What a plan is expected to cost, and whether it fits."""

from latentcert.runs.plan import Plan
from latentcert.work.limits import MEMORY_SETTING, memory_bound, size_text
from latentcert.work.progress import duration
from latentcert.work.scheduler import Scheduler

_START_AND_REPORT = 2.0


def expected_seconds(plan: Plan) -> float:
    sources = [cell.source for cell in plan.cells]
    shared = _START_AND_REPORT + type(sources[0]).preparing_seconds(sources)
    return shared + sum(cell.inventory.cost.seconds for cell in plan.cells)


def cost_line(plan: Plan) -> str:
    costs, seconds = [cell.inventory.cost for cell in plan.cells], expected_seconds(plan)
    return (
        f"Expected with one worker, nothing cached and your own code aside: about {duration(seconds)}, "
        f"{size_text(max(cost.memory_bytes for cost in costs))} of memory a worker, and "
        f"{size_text(sum(cost.disk_bytes for cost in costs))} of disk."
    )


def too_large(plan: Plan, scheduler: Scheduler) -> str | None:
    """Why the study would not fit in this machine's memory, and what to cut."""
    if scheduler.ray and len(plan.cells) > 1:  # They run on other machines.
        return None
    costs, on_gpu = [cell.inventory.cost for cell in plan.cells], scheduler.device != "cpu"
    sizes = sorted(((cost.memory_bytes - on_gpu * cost.model_bytes, cost.cut) for cost in costs), reverse=True)
    needed, bound = sum(size for size, _ in sizes[: scheduler.workers]), memory_bound()
    if needed <= bound:
        return None
    cut = "Use fewer workers" if sizes[0][0] <= bound else sizes[0][1]
    return (
        f"This study needs about {size_text(needed)} of memory, and there is {size_text(bound)}. {cut}, or set "
        f"{MEMORY_SETTING}=inf to try all the same."
    )
