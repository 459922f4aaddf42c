"""Every code block of the README, the guide and the tutorials, run in its page's order in an empty folder.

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
import pytest

import latentcert

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", DOCS / "index.md", *sorted(DOCS.glob("guide/*.md")), *sorted(DOCS.glob("tutorials/*.md"))]
BLOCK = re.compile(r'^ *```(\w*)(?: title="(.*)")?\n((?s:.*?))^ *```$', re.MULTILINE)
NEEDS = {"README.md": "transformers", "language-models.md": "transformers", "execution.md": "torch"}
NEEDS |= {"world-models.md": "gymnasium", "planning.md": "torch"}
SMALLER = {
    "--trials 100 --power-trials 20": "--trials 1 --power-trials 0",
    '**task, out="simulated"': '**task, out="simulated", horizon=4, protocol={"candidates": 16, "iterations": 2}',
    "executor_updates=3000": "executor_updates=100",
    "run alchemy": 'run alchemy --set source.model=tiny --set source.sites=[\\"h2\\"] --set source.train_contexts=8 '
    "--set source.dev_contexts=2 --set source.test_contexts=8 --set protocol.diagnostics=[]",
    '"openai-community/gpt2"': '"tiny"\nsites = ["h2"]',
    '["kitchen", "garden", "office"]': '["jar", "cup", "bowl"]',  # Words that the tiny tokenizer has.
    '["old", "young", "small"]': '["old"]',
}


def readers_own_data():
    """The README speaks of arrays and a model that the reader has."""
    rng = np.random.default_rng(0)
    actions = rng.normal(size=(60, 12, 2))
    states = np.cumsum(np.concatenate([rng.normal(size=(60, 1, 2)), actions], axis=1), axis=1)

    def model(context, taken):
        return context[:, -1:] + np.cumsum(taken, axis=1)

    return {"latents": states, "actions": actions, "states": states, "model": model}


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
@pytest.mark.parametrize("page", [p for p in PAGES if "```" in p.read_text("utf-8")], ids=lambda page: page.stem)
def test_every_block_runs_and_prints_what_it_says(page, cli, capsys, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    if needed := NEEDS.get(page.name):
        pytest.importorskip(needed)
    if needed == "transformers":
        from tests.tiny_models import save_tiny

        save_tiny("gpt2", tmp_path / "tiny")
    text, names = page.read_text("utf-8"), readers_own_data() if page.name == "README.md" else {}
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


def test_the_links_of_the_readme_and_of_contributing_lead_to_files():
    for page in ("README.md", "CONTRIBUTING.md", "CHANGELOG.md"):
        for link in re.findall(r"\]\((?!http)([^)#]+)", (ROOT / page).read_text("utf-8")):
            assert (ROOT / link).is_file(), f"{page}: {link}"


def test_the_citation_has_the_version_of_the_package():
    version = tomllib.loads((ROOT / "pyproject.toml").read_text("utf-8"))["project"]["version"]
    assert f"\nversion: {version}\n" in (ROOT / "CITATION.cff").read_text("utf-8")
