"""Every code block of the README and the manual, run in its page's order in an empty folder.

A Python line that ends `# → text` must print that text. A TOML block is saved under its title.
"""

import re
import runpy
import shlex
import subprocess
import sys
import tomllib
from pathlib import Path

import numpy as np
import polars as pl
import pytest

import latentcert
from latentcert.papers import CATALOGUE
from tests.trajectories.planning.worlds import earning

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", ROOT / "CONTRIBUTING.md", ROOT / "CHANGELOG.md", *sorted(DOCS.rglob("*.md"))]
# These blocks need other libraries, or stand-ins for them: see wrappers/test_manuals_blocks.py and lm/test_caches.py.
TESTED_ELSEWHERE = [DOCS / "reference/wrappers.md", DOCS / "reference/language-models.md"]
RUNNABLE = [page for page in PAGES if "```" in page.read_text("utf-8") and page not in TESTED_ELSEWHERE]
BLOCK = re.compile(r'^ *```(\w*)(?: title="(.*)")?\n((?s:.*?))^ *```$', re.MULTILINE)
NEEDS = {"README": "transformers", "tutorials/language-models": "transformers", "tutorials/execution": "torch"}
NEEDS |= {"tutorials/world-models": "gymnasium", "tutorials/planning": "torch"}
SMALLER = {
    "--trials 100 --power-trials 20": "--trials 1 --power-trials 0",
    '**task, out="simulated"': '**task, out="simulated", horizon=4, protocol={"candidates": 16, "iterations": 2}',
    "export haptic-synthetic": "export haptic-synthetic --set source.speeds=[40,50] --set source.surfaces=12",
    "executor_updates=3000": "executor_updates=100",
    "run alchemy": 'run alchemy --set source.model=tiny --set source.sites=[\\"h2\\"] --set source.train_contexts=8 '
    "--set source.dev_contexts=2 --set source.test_contexts=8 --set protocol.diagnostics=[]",
    '"openai-community/gpt2"': '"tiny"\nsites = ["h2"]',
    '["kitchen", "garden", "office"]': '["jar", "cup", "bowl"]',  # Words that the tiny tokenizer has.
    '["old", "young", "small"]': '["old"]',
}


def name_of(page):
    return page.relative_to(ROOT).with_suffix("").as_posix().removeprefix("docs/")


def readers_own_data():
    """The arrays and the model that the reader is said to have."""
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(60, 12, 2))
    states = np.cumsum(np.concatenate([rng.normal(size=(60, 1, 2)), actions], axis=1), axis=1)

    def model(context, taken):
        return context[:, -1:] + np.cumsum(taken, axis=1)

    return {"latents": states, "actions": actions, "states": states, "model": model}


def readers_own_rewards():
    given = earning()
    return given | {"latents": given["representations"]}


def readers_own_log():
    given = readers_own_data()
    frames, actions = given["states"][:, :-1].reshape(-1, 2), given["actions"].reshape(-1, 2)
    np.savez("log.npz", observations=2 * frames, actions=actions, qpos=frames, episode_lengths=np.full(60, 12))
    return {"encoder": lambda seen: seen / 2, "model": given["model"]}


def readers_own_table():
    given, rows = readers_own_data(), np.arange(60 * 13)
    frames, roots = given["states"].reshape(-1, 2), pl.col("Trial ID") % 13 == 0
    table = pl.DataFrame({"Trial ID": rows, "state_x": frames[:, 0], "Remarks": "none"})
    moved = pl.when(~roots).then(pl.col("state_x").diff())
    table.with_columns(parent=pl.when(~roots).then(pl.col("Trial ID") - 1), action_x=moved).write_csv(
        "observations.csv"
    )
    np.savez("latents.npz", h4=frames, h16=2 * frames)
    return {}


READERS_OWN = {
    "README": readers_own_data,
    "guide/designing": readers_own_data,
    "reference/planning": readers_own_rewards,
    "reference/data-sets": readers_own_log,
    "reference/inputs": readers_own_table,
}


def run_command(line, cli, monkeypatch):
    program, *arguments = shlex.split(line, comments=True)
    if program == "latentcert":
        status, _, error = cli(*arguments)
        assert status == 0, f"{line}: {error}"
    elif program == "python":
        assert arguments[0] == "-m"
        monkeypatch.setattr(sys, "argv", arguments[1:])
        runpy.run_path(str(ROOT / f"{arguments[1].replace('.', '/')}.py"), run_name="__main__")
    else:
        # CI itself runs `make test` and `make docs`, and test_reports.py runs the recipe of `make demo`.
        assert program == "make"
        recipe = subprocess.run(["make", "-n", *arguments], cwd=ROOT, capture_output=True, text=True, check=True).stdout
        assert {"demo": "latentcert demo", "test": "pytest", "docs": "zensical build"}[arguments[0]] in recipe


@pytest.mark.slow
@pytest.mark.usefixtures("no_report")
@pytest.mark.parametrize("page", RUNNABLE, ids=name_of)
def test_every_block_runs_and_prints_what_it_says(page, cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if needed := NEEDS.get(name_of(page)):
        pytest.importorskip(needed)
    if needed == "transformers":
        from tests.tiny_models import save_tiny

        save_tiny("gpt2", tmp_path / "tiny")
    text, names = page.read_text("utf-8"), READERS_OWN.get(name_of(page), dict)()
    blocks = BLOCK.findall(text)
    assert 2 * len(blocks) == text.count("```")
    for language, title, code in blocks:
        for whole, small in SMALLER.items():
            code = code.replace(whole, small)
        if language == "toml":
            Path(title).write_text(code, "utf-8")
        elif language == "sh":
            for line in code.splitlines():
                run_command(line, cli, monkeypatch)
        else:
            assert language == "python"
            capsys.readouterr()
            exec(compile(code, str(page), "exec"), names)
            printed = iter(capsys.readouterr().out.splitlines())
            assert all(promised in printed for promised in re.findall("# → (.*)", code)), code


def quoted(pattern):
    """What a pattern finds in the code that the pages quote within their sentences."""
    return sorted({found for page in PAGES for found in re.findall(f"`{pattern}[^`]*`", page.read_text("utf-8"))})


@pytest.mark.parametrize("line", quoted(r"latentcert run ([a-z][^`]*)"), ids=lambda line: line[:40])
def test_a_quoted_run_names_a_preset_and_valid_settings(line, cli, monkeypatch):
    """These take minutes, so each is stopped where it would first touch its data."""

    def stop(*_):
        raise latentcert.InputError("The settings are valid.")

    for sources in CATALOGUE.sources.values():
        for source in sources.values():
            monkeypatch.setattr(f"{source.replace(':', '.')}.inventory", stop)
    assert "The settings are valid." in cli("check", *shlex.split(re.sub(r"--workers \w+", "", line)))[2]


def test_every_quoted_script_exists():
    modules = quoted(r"python -m ([\w.]+)")
    assert modules and [each for each in modules if not (ROOT / f"{each.replace('.', '/')}.py").is_file()] == []


def test_the_reference_has_every_public_name():
    documented = re.findall(r"^::: latentcert\.(\w+)$", (DOCS / "reference/api.md").read_text("utf-8"), re.MULTILINE)
    assert sorted(documented) == sorted(latentcert.__all__)


def test_every_term_that_the_guide_sets_in_italics_is_in_the_glossary():
    glossary = (DOCS / "glossary.md").read_text("utf-8").lower()
    terms = re.findall(r"^(.+)\n: ", glossary, re.MULTILINE) + re.findall(r"\*(\w[\w -]*)\*", glossary)
    stems = {part[:4] for term in terms for part in term.split(", ")}
    for page in DOCS.glob("guide/*.md"):
        for term in re.findall(r"(?<![*\w])\*(\w[\w ]+)\*(?!\*)", BLOCK.sub("", page.read_text("utf-8"))):
            assert {term.lower()[:4], term.lower().removesuffix("s")[:4]} & stems, f"{page.name}: {term}"


def anchors(page):
    headings = re.findall(r"^#+ (.*)", BLOCK.sub("", page.read_text("utf-8")), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


def test_the_links_of_the_pages_outside_the_site_lead_to_files_and_headings():
    """The site's own links are checked by `make docs`."""
    for page in (page for page in PAGES if page.parent == ROOT):
        for path, anchor in re.findall(r"\]\((?!http)([^)#]+)#?([^)]*)", page.read_text("utf-8")):
            assert (ROOT / path).is_file(), f"{page.name}: {path}"
            assert not anchor or anchor in anchors(ROOT / path), f"{page.name}: {path}#{anchor}"


def test_the_citation_has_the_version_of_the_package():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
