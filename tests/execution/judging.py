"""Judging the arguments of `certify_execution` in memory, with no folder and no report."""

from dataclasses import dataclass

from latentcert.execution.method import METHOD
from latentcert.method import SPLITS, Opened, claims_of, judge_in_memory
from latentcert.runs.arguments import draft_of
from latentcert.runs.plan import make_plan
from latentcert.workers.scheduler import Scheduler


@dataclass
class Judged:
    opened: Opened
    claims: dict
    metrics: dict
    notes: list

    @property
    def verdict(self):
        return self.claims["execution"].verdict

    @property
    def facts(self):
        return self.opened.fitted.facts


def planned(given, **protocol):
    inputs = {name: given.get(name) for name in ("trajectories", "entities", "executor")}
    options = {"protocol": given["protocol"] | protocol, "unseal": "always"}
    return make_plan(draft_of("execution", "files", inputs, {"modalities": given["modalities"]}, options), Scheduler())


def judged(given, **protocol):
    plan = planned(given, **protocol)
    parts = {part: plan.first_primary.source.load(part, Scheduler()) for part in SPLITS}
    opened = judge_in_memory(METHOD, plan.first_primary.cell, parts, Scheduler())
    metrics = {name: value for stage in opened.earlier.values() for name, value in stage.metrics.items()}
    return Judged(opened, claims_of(METHOD, opened.earlier), metrics, plan.notes)
