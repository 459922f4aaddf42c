"""All that a user can ask of a finished run, through public names only. See tests/fixtures/README.md.

`tests/fixtures/0.2.0/answers/` holds what release 0.2.0 answered, so the questions here must never change.
"""

import json
import os
import shutil
import subprocess
import sys
from functools import partial
from pathlib import Path
from tempfile import TemporaryDirectory

import numpy as np

import latentcert

FIXTURES = Path(__file__).parents[1] / "fixtures"

_SIBLINGS = {
    "closure": "0.2.0/closure-labels/finished",
    "rollout": "0.2.0/rollout-linear/finished",
    "substitution": "0.2.0/substitution-categories/finished",
    "execution": "format-1/execution-ovens/finished",
}
_FIELDS = (
    *("format", "method_version", "certificate", "title", "digest", "headline", "verdict", "caveats", "standing"),
    *("unsealed", "metrics", "gates_changed", "events", "diagnostics", "notes", "figures"),
)
_ROWS, _WIDEST = 12, 16


def finished_runs():
    """Each finished run, by the name of its answers."""
    runs = {f"0.1.0-{name}": FIXTURES / "format-1" / name for name in ("closure", "substitution", "execution")}
    for release, folder in (("0.1.0", "format-1"), ("0.2.0", "0.2.0")):
        runs |= {f"{release}-{run.parent.name}": run for run in sorted((FIXTURES / folder).glob("*/finished"))}
    return runs


def stored(name):
    """What `answers` gave under release 0.2.0."""
    folder = FIXTURES / "0.2.0" / "answers"
    with np.load(folder / f"{name}.npz") as arrays:
        return json.loads((folder / f"{name}.json").read_bytes()) | dict(arrays)


def command(*arguments):
    """(exit status, standard output, standard error)"""
    done = subprocess.run(
        [sys.executable, "-m", "latentcert", *map(str, arguments)],
        capture_output=True,
        encoding="utf-8",
        env=os.environ | {"COLUMNS": "200", "NO_COLOR": "1", "PYTHONUTF8": "1"},
    )
    return done.returncode, done.stdout, done.stderr


def answers(run, cli=command) -> dict:
    """By question: an array of numbers, or a JSON value. A refusal is `{"error": its class, "message": its text}`.

    It works on a copy of the run. In text, `<folder>` stands for the place of that copy.
    """
    with TemporaryDirectory() as name:
        folder = Path(name).resolve()
        certificate = latentcert.load(shutil.copytree(run, folder / "run"))
        shutil.copytree(run, folder / "copy")
        shutil.copytree(FIXTURES / _SIBLINGS[certificate.certificate], folder / "sibling")
        questions = (_of_record(certificate), _of_fits(certificate), _of_commands(folder, cli))
        return {key: _plain(value, str(folder)) for each in questions for key, value in each}


def _of_record(certificate):
    yield from ((name, getattr(certificate, name)) for name in _FIELDS)
    yield from {"repr": repr(certificate), "str": str(certificate)}.items()
    yield from {"path": str(certificate.path), "report": str(certificate.report)}.items()
    for name, claim in certificate.claims.items():
        yield f"claims/{name}", {key: getattr(claim, key) for key in ("verdict", "paper_verdict", "reason", "requires")}
        yield f"claims/{name}/checks", [[check.name, check.value, check.passed] for check in claim.checks]
    for number, cell in enumerate(certificate.cells):
        yield f"cells/{number}", {key: getattr(cell, key) for key in ("settings", "primary", "unsealed", "caveats")}
        yield f"cells/{number}/verdicts", {name: claim.verdict for name, claim in cell.claims.items()}
    for name in certificate.figures:
        axes = certificate.figure(name).axes
        yield f"figure/{name}", [[each.get_xlabel(), each.get_ylabel()] for each in axes]
    yield from _asked("figure/absent", partial(certificate.figure, "absent"))
    yield from _asked("predictions", certificate.predictions, _of_frame)


def _of_fits(certificate):
    sites = json.loads(min(certificate.path.glob("data/train-*/bundle.json")).read_bytes())["facts"].get("sites", [])
    places = [{}, *({"cell": cell} for cell in range(len(certificate.cells)))]
    for place in places:
        yield from _asked(_called("chart", place), partial(certificate.chart, **place), _of_chart)
    for part in ("dev", "test"):
        yield from _asked(f"latents({part})", partial(certificate.latents, part), _of_latents)
    yield from _asked("maps(site=absent)", partial(certificate.maps, site="absent"))
    for place in [*places, *({"site": site} for site in sites)]:
        latents = partial(certificate.latents, **place)
        yield from _asked(_called("latents", place), latents, _of_latents)
        h = _numbers(3, latents()[0].size) if sites else None
        yield from _asked(_called("maps", place), partial(certificate.maps, **place), partial(_of_maps, h))
        yield from _asked(_called("probe", place), partial(certificate.probe, **place), partial(_of_probe, h))
        yield from _asked(_called("subspace", place), partial(certificate.subspace, **place))


def _of_commands(folder, cli):
    run = folder / "run"
    yield "show", cli("show", run)
    for other in ("copy", "sibling"):
        comparison = latentcert.compare([run, folder / other])
        tables = {name: getattr(comparison, name) for name in ("table", "paired")}
        yield f"compare/{other}/warnings", comparison.warnings
        yield from ((f"compare/{other}/{name}", [table.columns, *table.rows]) for name, table in tables.items())
    yield "export", cli("export", run, folder / "exported")
    files = sorted(file for file in (folder / "exported").rglob("*") if file.is_file())
    yield "export/files", [file.relative_to(folder / "exported").as_posix() for file in files]
    yield from ((f"export/{file.name}", file.read_text("utf-8")) for file in files if file.suffix == ".toml")


def _of_frame(frame):
    yield "shape", frame.shape
    yield "dtypes", [[name, str(dtype)] for name, dtype in frame.schema.items()]
    yield "rows", frame[_spread(frame.height)].to_dict(as_series=False)
    yield "sums", {name: frame[name].sum() for name, dtype in frame.schema.items() if dtype.is_numeric()}


def _of_latents(latents):
    yield "about", [latents.model, latents.site, latents.shape, str(latents.dtype)]
    yield "rows", np.array(latents[_spread(len(latents))][..., :_WIDEST])


def _of_maps(h, maps):
    yield "actions", list(maps)
    first, *_, last = [*maps.values(), *maps.values()]
    for name, action_map in {**maps, "first then last": first.then(last)}.items():
        moved = _first_taken(partial(_moved, action_map, h))
        yield f"{name}/about", [repr(action_map), action_map.actions, action_map.model, action_map.site]
        yield f"{name}/result", np.array(moved[:, :_WIDEST])
        yield f"{name}/origin", [isinstance(moved, latentcert.Latents), moved.model, moved.site]
        yield from _asked(f"{name}/matrix", lambda each=action_map: each.matrix[:_WIDEST, :_WIDEST])
        yield from _asked(f"{name}/bias", lambda each=action_map: each.bias[:_WIDEST])
    yield from _asked("foreign", partial(first, latentcert.Latents(h, site="elsewhere")))


def _moved(action_map, h, components):
    return action_map(h, *(_numbers(len(h), components) + step for step in range(action_map.actions.count("all"))))


def _of_probe(h, probe):
    states = probe(h)
    yield "about", [repr(probe), probe.variables, probe.model, probe.site, states.dtype.kind]
    yield "result", states


def _of_chart(chart):
    decoded = _first_taken(lambda rank: chart.decode(_numbers(2, rank)))
    yield "names", chart.queries if hasattr(chart, "queries") else chart.words
    yield "decoded", decoded
    yield "result", chart(_numbers(*decoded.shape))


def _asked(key, call, details=None):
    try:
        result = call()
    except (latentcert.InputError, latentcert.IntegrityError) as error:
        yield key, {"error": type(error).__name__, "message": str(error)}
    else:
        yield from ((f"{key}/{name}", value) for name, value in details(result)) if details else [(key, result)]


def _called(method, arguments):
    return f"{method}({', '.join(f'{name}={value}' for name, value in arguments.items())})"


def _first_taken(call):
    """Nothing public gives a chart's rank or an action's width. The widest is tried first, since 1 broadcasts."""
    for size in range(_WIDEST, 1, -1):
        try:
            return call(size)
        except ValueError:
            continue
    return call(1)


def _numbers(*shape):
    return (np.arange(np.prod(shape)) * 37 % 61 - 30).reshape(shape) / 32


def _spread(count):
    return sorted({place * (count - 1) // (_ROWS - 1) for place in range(_ROWS)})


def _plain(value, folder):
    if isinstance(value, np.ndarray):
        return value if value.dtype.kind in "fiub" else value.tolist()
    if hasattr(value, "model_dump"):
        return _plain(value.model_dump(mode="json"), folder)
    if isinstance(value, dict):
        return {key: _plain(inner, folder) for key, inner in value.items()}
    if isinstance(value, list | tuple):
        return [_plain(inner, folder) for inner in value]
    return str(value).replace(folder, "<folder>") if isinstance(value, str) else value
