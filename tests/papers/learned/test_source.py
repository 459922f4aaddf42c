"""Learned worlds from end to end: the presets, planted models, and a user's table."""

import subprocess
import sys
from types import SimpleNamespace

import numpy as np
import pytest

import latentcert
from latentcert.papers import CATALOGUE
from latentcert.papers.learned.recipe import PAD
from latentcert.papers.learned.source import Learned
from latentcert.papers.worlds import WORLDS, read_world
from latentcert.runs.plan import cost_line, make_plan
from latentcert.runs.studies import read_study
from latentcert.workers.progress import duration
from latentcert.workers.scheduler import Scheduler

pytestmark = pytest.mark.usefixtures("no_report")
TINY = {"source.examples": 16, "source.batch": 8, "source.layers": 1, "source.width": 24, "source.test_cases": 8}
QUICK = TINY | {"seed": 0, "protocol.diagnostics": []}


def checkpoints(*shares):
    return {"sweep": [{"source.checkpoint": list(shares)}]}


@pytest.mark.parametrize(("preset", "cells", "primary"), [("learned-s5", 144, 6), ("learned-z11", 108, 9)])
def test_the_paper_presets_have_the_papers_sizes(preset, cells, primary):
    plan = make_plan(read_study(preset, {}, CATALOGUE), Scheduler())
    assert (len(plan.cells), sum(cell.primary for cell in plan.cells)) == (cells, primary)
    sizes = {cell.source.settings.scale: cell.source.recipe.shape.parameters for cell in plan.cells}
    assert sizes == pytest.approx({"small": 3.2e6, "medium": 25.3e6, "large": 85.2e6}, rel=0.03)
    assert sum(cell.source.settings.step > 0 for cell in plan.cells) == cells - 9


def test_check_counts_training_once_as_far_as_the_last_checkpoint():
    def training(*shares):
        plan = make_plan(
            read_study("learned-s4", {"primary": {}, "source.scale": "large"} | checkpoints(*shares), CATALOGUE),
            Scheduler(),
        )
        seconds = Learned.preparing_seconds([cell.source for cell in plan.cells])
        assert duration(seconds + sum(cell.inventory.cost.seconds for cell in plan.cells)) in cost_line(plan)
        return seconds

    assert training(0.5, 0.25) == training(0.5) == training(1.0) / 2 > 0


@pytest.mark.parametrize("preset", ["learned-s5", "learned-z11"])
@pytest.mark.slow
def test_a_paper_preset_runs_when_cut_down(preset, tmp_path):
    pytest.importorskip("torch")
    cut = {"source.scale": "large", "source.checkpoint": 1.0, "source.tree_paths": 2, "seed": 0}
    certificate = latentcert.run(preset, tmp_path, set=TINY | cut)
    assert {event.status for event in certificate.events.values()} == {"RIGHT_CENSORED"}
    assert (certificate.metrics["learned.examples"], certificate.claims["behaviour"].verdict) == (16, "NOT_SUPPORTED")
    assert {"one_step.nrmse", "composition.nrmse", "learned.routes.longer"} <= set(certificate.metrics)
    assert {d.status for name, d in certificate.diagnostics.items() if name != "h5"} == {"done"}


def plant(monkeypatch, code):
    """Every checkpoint becomes a model that is always right, and whose site is `code[state]`."""

    def trained(recipe, step, scheduler):
        def read(tokens, depth, scheduler):
            state = tokens[:, 0]
            for token in tokens[:, 1:].T:
                state = np.where(token == PAD, state, recipe.table[state, np.maximum(token - len(code), 0)])
            return {"answers": state, "site": code[state].astype(np.float32)}

        return SimpleNamespace(shape=recipe.shape, digest="planted", read=read)

    monkeypatch.setattr("latentcert.papers.learned.source.trained", trained)
    monkeypatch.setattr("latentcert.papers.learned.source.train", lambda *_: None)


def test_a_linear_code_earns_every_event_but_never_k_before_training(tmp_path, monkeypatch):
    plant(monkeypatch, np.array([np.eye(4)[[int(d) - 1 for d in state]].ravel() for state in WORLDS["s4"]().states]))
    certificate = latentcert.run("learned-s4", tmp_path, set=QUICK | checkpoints(0.0, 0.25, 0.5, 1.0))
    assert certificate.cells[0].claims["closure"].verdict == "SUPPORTED"
    assert {name: event.time for name, event in certificate.events.items()} == {"E": 0, "D": 0, "J": 0, "K": 8}
    assert [certificate.claims[name].verdict for name in ("behaviour", "inverse")] == ["SUPPORTED"] * 2


def test_a_look_up_code_does_the_task_and_never_closes(tmp_path, monkeypatch):
    plant(monkeypatch, np.random.default_rng(0).normal(size=(24, 64)))
    events = latentcert.run("learned-s4", tmp_path, set=QUICK | checkpoints(1.0)).events
    assert [event.status for event in events.values()] == ["OBSERVED"] * 3 + ["RIGHT_CENSORED"]


def test_a_sealed_run_shows_no_event_and_no_test_figure(tmp_path, monkeypatch):
    plant(monkeypatch, np.eye(24))
    certificate = latentcert.run("learned-s4", tmp_path, set=QUICK | checkpoints(0.5, 1.0) | {"unseal": "never"})
    assert {event.status for event in certificate.events.values()} == {"RIGHT_CENSORED"}
    assert not [name for name in certificate.metrics if name.startswith("learned.")]


@pytest.mark.slow
def test_a_real_untrained_model_earns_nothing(tmp_path):
    pytest.importorskip("torch")
    certificate = latentcert.run("learned-s4", tmp_path, set={"seed": 0, "source.checkpoint": 0.0})
    assert certificate.metrics["learned.examples"] == 0
    assert {event.status for event in certificate.events.values()} == {"RIGHT_CENSORED"}


@pytest.mark.slow
def test_check_needs_no_torch_and_run_names_the_extra(tmp_path):
    script = (
        "import sys; sys.modules['torch'] = None; import latentcert\n"
        "from latentcert.cli import main\n"
        "try: latentcert.run('learned-s4', sys.argv[1])\n"
        "except latentcert.InputError as error: print(error)\n"
        "main(['check', 'learned-s4'])"
    )
    done = subprocess.run([sys.executable, "-c", script, tmp_path], capture_output=True, text=True, check=True)
    assert 'needs the "torch" extra' in done.stdout
    assert "27 cells" in done.stdout + done.stderr


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ("protocol.sources=all", "come back as sources"),
        ("protocol.error=relative", "NRMSE"),
        ("protocol.site=h5", "which the source lacks"),
        ("source.width=30", "4 heads do not divide the width, 30"),
        ("source.checkpoint=4096", "less than or equal to 1"),
    ],
)
def test_settings_that_cannot_work_are_refused(change, message):
    key, value = change.split("=")
    with pytest.raises(latentcert.InputError, match=message):
        make_plan(read_study("learned-s4", {key: int(value) if value.isdigit() else value}, CATALOGUE), Scheduler())


CORRIDOR = [f"{n:03},{name},{min(max(n + by, 0), 8):03}" for n in range(9) for name, by in (("go up", 1), ("down", -1))]


def write(folder, rows, header="state,action,next_state"):
    (folder / "world.csv").write_text("\n".join([header, *rows]))
    return folder / "world.csv"


def test_a_users_table_runs_and_its_row_order_changes_nothing(tmp_path):
    pytest.importorskip("torch")
    changes = QUICK | checkpoints(1.0) | {"source.table": str(write(tmp_path, CORRIDOR))}
    certificate = latentcert.run("learned-s4", tmp_path / "run", set=changes)
    assert "learned.pairs" in certificate.metrics
    assert "learned.loops" not in certificate.metrics
    assert any("No action has an inverse" in note for note in certificate.notes)
    assert str(tmp_path) not in (tmp_path / "run/certificate.json").read_text()

    world = read_world(write(tmp_path, [*CORRIDOR[::-1], CORRIDOR[0]]), "world.csv", {})
    assert (world.states[7], world.actions, world.table[7].tolist()) == ("007", ("down", "go up"), [6, 8])
    assert make_plan(read_study("learned-s4", changes, CATALOGUE), Scheduler()).digest == certificate.digest
    write(tmp_path, ["000,go up,002", *CORRIDOR[1:]])
    assert make_plan(read_study("learned-s4", changes, CATALOGUE), Scheduler()).digest != certificate.digest


@pytest.mark.parametrize(
    ("rows", "message"),
    [
        ([*CORRIDOR, "000,go up,005"], 'row 20: the table is not a function. The action "go up" leads from "000"'),
        (CORRIDOR[:-1], 'incomplete: no row says where the action "down" leads from the state "008"'),
        (["000,go up,0011", *CORRIDOR[1:]], 'row 2: the next_state "0011" is an unknown state'),
        (["000,go up,", *CORRIDOR[1:]], 'row 2: the column "next_state" is empty'),
        (CORRIDOR[::2], "has 1 actions"),
    ],
)
def test_a_broken_table_gets_a_clear_error(cli, tmp_path, rows, message):
    status, _, errors = cli("check", "learned-s4", f"--set=source.table={write(tmp_path, rows)}")
    assert status == 2
    assert message in " ".join(errors.split())
