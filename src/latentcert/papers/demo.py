"""One small built-in study of each certificate, offline."""

from collections.abc import Callable
from importlib.util import find_spec
from itertools import starmap
from pathlib import Path

from latentcert.checks.arrays import Json
from latentcert.errors import missing_extra
from latentcert.report.certificate import Certificate
from latentcert.report.page import exhibit_page, require_page_or_nothing
from latentcert.report.text import caveat_text
from latentcert.stored.files import write_file
from latentcert.stored.folder import REPORT

_NOTE = (
    "The execution study is cut to a small world and a short training, so expect it to miss some checks, and to show "
    "how a certificate says no. The preset oscillator is the whole study."
)
_TITLE = "The latentcert demo"
_STUDIES: dict[str, tuple[str, dict[str, Json]]] = {
    "closure": ("carrier", {"source.embedding": 0, "source.fold": 0}),
    "rollout": ("pendulum", {}),
    "planning": ("pendulum-planning", {"protocol.problems": 60}),
    "substitution": (
        "haptic-synthetic",
        {"source.directions": [0, 90], "source.speeds": [30, 40, 60], "source.forces": [500], "source.path_mm": 12},
    ),
    "execution": (
        "oscillator",
        {
            "source.levels": 4,
            "protocol.executor_updates": 2000,
            "protocol.compiler_updates": 60,
            "protocol.table_error": 0.02,
        },
    ),
}


def run_demo(out: Path, run: Callable[..., Certificate]) -> tuple[list[Certificate], Path, str]:
    """Run each study with `run`, which is `latentcert.run`.

    Return the certificates, the page that links them, and a note on execution, which is left out without torch.
    """
    page = out.absolute() / REPORT
    require_page_or_nothing(page, _TITLE)
    has_torch = find_spec("torch") is not None
    note = _NOTE if has_torch else str(missing_extra("torch", "The execution study is left out, since it"))
    certificates = [
        run(preset, page.parent / name, set=changes, record=False)
        for name, (preset, changes) in _STUDIES.items()
        if has_torch or name != "execution"
    ]
    links = [
        (
            f"{c.certificate}: {c.verdict} (latentcert {c.release})",
            f"{c.path.name}/{REPORT}",
            " ".join([f"{c.title}.", c.claims[c.headline].reason, *starmap(caveat_text, c.caveats.items())]),
        )
        for c in certificates
    ]
    about = f"One small study of each certificate, on synthetic data. {note}"
    write_file(page, exhibit_page(_TITLE, about, [], [], links))
    return certificates, page, note
