"""Where, when and with what a run was made."""

import json
import os
import platform
import subprocess
import sys
import time
from contextlib import suppress
from importlib import metadata
from pathlib import Path

from latentcert.runs.ledger import now
from latentcert.runs.plan import Plan
from latentcert.work.progress import duration
from latentcert.work.scheduler import Scheduler

_PACKAGES = ("latentcert", "numpy", "scipy", "polars", "torch", "transformers", "ray")


def provenance(plan: Plan, scheduler: Scheduler, frozen_at: str, started: float) -> dict[str, str]:
    """`started` is this process's `time.monotonic()` when the run began or resumed."""
    lines = {"python": platform.python_version()}
    for package in _PACKAGES:
        with suppress(metadata.PackageNotFoundError):
            lines[package] = metadata.version(package)
    if commit := _code_commit():
        lines["code commit"] = commit
    lines |= {
        "system": platform.platform(),
        "hardware": f"{platform.machine()}, {os.cpu_count()} cores",
        "device": scheduler.device,
        "workers": "a Ray cluster" if scheduler.ray else str(scheduler.workers),
        "frozen": frozen_at,
        "finished": now(),
        "time since the last start": duration(time.monotonic() - started),
    }
    if sys.platform != "win32":
        import resource

        peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        lines["peak memory of the driver"] = f"{peak / 1e9:.2f} GB"
    for key in dict.fromkeys(key for cell in plan.cells for key in cell.inventory.provenance):
        lines[key] = "; ".join(dict.fromkeys(cell.inventory.provenance.get(key, "") for cell in plan.cells))
    return lines


def _code_commit() -> str | None:
    """The commit of a checkout, or the one that pip noted when it installed from git."""
    checkout = Path(__file__).parents[3]
    if (checkout / ".git").exists() and (checkout / "src" / "latentcert").is_dir():
        with suppress(OSError, subprocess.SubprocessError):
            command = ["git", "--no-optional-locks", "describe", "--always", "--dirty", "--abbrev=40", "--exclude=*"]
            return subprocess.run(command, cwd=checkout, capture_output=True, text=True, check=True).stdout.strip()
    with suppress(metadata.PackageNotFoundError, KeyError, ValueError):
        origin = metadata.distribution("latentcert").read_text("direct_url.json") or "{}"
        return json.loads(origin)["vcs_info"]["commit_id"]
    return None
