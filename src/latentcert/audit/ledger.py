"""Checks the ledger: its chain, its order, and the files and bundles that it vouches for."""

from contextlib import suppress
from dataclasses import dataclass

from latentcert.audit.findings import Fault, Findings
from latentcert.audit.folder import Folder, bundle_digest, bundle_files, json_digest, parse_json, read_bundle
from latentcert.audit.frozen import FROZEN, REFROZEN, STUDY_FILES
from latentcert.checks.arrays import Json

LEDGER = "ledger.jsonl"
DEVELOPMENT = "development"
_FROZEN_FILES = ("frozen.json", "study.toml", "preregistration.txt")
_FINISHED_FILES = ("certificate.json", "statement.intoto.json", "report.html")
_SAMPLED = ("sampled", "")
_FAILED_BEFORE_OPENING = [("failed", subject) for subject in ("train", "dev", "fitted", DEVELOPMENT)]
_BEFORE_OPENING = [
    ("loaded", "train"),
    ("loaded", "dev"),
    ("fitted", ""),
    ("scored", DEVELOPMENT),
    ("decided", DEVELOPMENT),
]

Events = dict[tuple[str, str], Json]
"""One cell's data, by event and subject."""


@dataclass(frozen=True)
class Ledger:
    """The lines of a run's ledger, and each cell's events."""

    superseded: list[Json]
    """The lines that an earlier release wrote before the study was frozen again. They vouch only for their files."""
    lines: list[Json]
    """The lines of the run itself, from its event `frozen` or `refrozen`."""
    cells: list[Events]

    @property
    def recorded(self) -> bool:
        """Whether every opening of a sealed part went into the user's record of looks."""
        return all(line["data"]["recorded"] is True for line in self.lines if line["event"] == "unsealed")

    @property
    def late_look(self) -> bool:
        """Whether the run found, as it ended, that the same study had been run before with other results."""
        return len(self.lines) > 2 and self.lines[-2]["event"] == "earlier_look"

    @property
    def unsealed_parts(self) -> tuple[str, ...]:
        """The parts that any cell unsealed, in order."""
        return tuple(dict.fromkeys(line["subject"] for line in self.lines if line["event"] == "unsealed"))


def failed(events: Events) -> bool:
    """Whether a cell's model failed after the freeze."""
    return any(event == "failed" for event, _ in events)


def _read_lines(folder: Folder) -> list[Json]:
    """Parses each line of the ledger."""
    return [parse_json(line, LEDGER) for line in folder.text(LEDGER).removesuffix("\n").split("\n")]


def frozen_file(folder: Folder) -> str:
    """The name of the frozen record that is in force: `refrozen.json` if the ledger has the event `refrozen`."""
    with suppress(Fault, OSError, KeyError, TypeError):
        if any(line["event"] == "refrozen" for line in _read_lines(folder)):
            return REFROZEN
    return FROZEN


def read_ledger(folder: Folder, cells: int, findings: Findings) -> Ledger:
    """Reads a run's ledger and checks its hash chain. `cells` is how many cells the run has."""
    here, lines, previous = findings.about(LEDGER), _read_lines(folder), None
    with findings.verifying("Ledger events in an unbroken hash chain: {}.", len(lines)):
        for number, line in enumerate(lines, 1):
            body = {key: value for key, value in line.items() if key != "hash"}
            here.require(line["hash"] == json_digest(body), f"line {number} does not match its hash")
            here.require(line["previous"] == previous, f"line {number} does not follow the line before it")
            previous = line["hash"]
    start = next((number for number, line in enumerate(lines) if line["event"] == "refrozen"), 0)
    by_cell: list[Events] = [{} for _ in range(cells)]
    for number, line in enumerate(lines[start:], start + 1):
        if line["cell"] is not None:
            key = (line["event"], line["subject"])
            if line["cell"] not in range(cells) or key in by_cell[line["cell"]]:
                raise Fault(LEDGER, f"line {number} repeats an event, or names a cell that was not frozen")
            by_cell[line["cell"]][key] = line["data"]
    if lines[-1]["event"] != "finished":
        raise Fault(LEDGER, "does not end with the event finished, so the run is unfinished")
    return Ledger(lines[:start], lines[start:], by_cell)


def check_order(ledger: Ledger, frozen: Json, sealed: tuple[str, ...], findings: Findings) -> None:
    """Checks that the ledger has just the events that are due, in their order, given the certificate's sealed parts."""
    here, lines, looks = findings.about(LEDGER), ledger.lines, frozen["earlier_looks"]
    with findings.verifying("The ledger's order: frozen, then every cell fitted and decided, then opened."):
        beginning = "refrozen" if ledger.superseded else "frozen"
        framing = [beginning, *["earlier_look"] * (len(looks) + ledger.late_look), "finished"]
        here.equal("the list of the run's own events", [e["event"] for e in lines if e["cell"] is None], framing)
        here.require(lines[0]["event"] == beginning, f"does not begin with the event {beginning}")
        here.equal("the list of earlier looks", [line["data"] for line in lines[1 : 1 + len(looks)]], looks)
        if ledger.late_look:
            here.equal("the digest of the last earlier look", lines[-2]["data"].get("digest"), frozen["digest"])
        for key in ("digest", "standing"):
            here.equal(f"the frozen {key}", lines[0]["data"].get(key), frozen[key])
        if ledger.superseded:
            _check_superseded(ledger.superseded, frozen["earlier"], here)
        for number, (events, cell) in enumerate(zip(ledger.cells, frozen["identity"]["cells"], strict=True)):
            _check_cell_order(number, events, cell.get("answers"), sealed, here)
            here.require(
                "model" in cell or not failed(events), f"cell {number} failed, and is not one of several models"
            )
        first = next((n for n, line in enumerate(lines) if line["event"] == "unsealed"), len(lines))
        early = _BEFORE_OPENING + _FAILED_BEFORE_OPENING
        late = [line for line in lines[first:] if (line["event"], line["subject"]) in early]
        here.require(not late, "a part was unsealed before every cell was fitted and decided")


def _check_superseded(lines: list[Json], earlier: Json, here: Findings) -> None:
    """Checks that the lines before the event `refrozen` froze the earlier study, and opened no sealed part."""
    events = [line["event"] for line in lines]
    here.require(events[0] == "frozen", "does not begin with the event frozen")
    here.require("unsealed" not in events, "a part was unsealed before the study was frozen again")
    for key in ("digest", "standing"):
        here.equal(f"the {key} that was first frozen", lines[0]["data"].get(key), earlier[key])


def _check_cell_order(
    number: int, events: Events, answers: str | None, sealed: tuple[str, ...], here: Findings
) -> None:
    """Checks one cell's events. `answers` is the frozen digest of what the user's own code answered, if it has any."""
    due = [_SAMPLED, *_BEFORE_OPENING] if answers else list(_BEFORE_OPENING)
    if any(event == "unsealed" for event, _ in events):
        due += [(event, part) for part in sealed for event in ("unsealed", "loaded", "scored", "decided")]
    found = list(events)
    if failed(events):
        place = min([event for event, _ in found].index("failed"), len(due) - 1)
        event, subject = due[place]
        if event in ("loaded", "fitted", "scored"):
            due[place:] = [("failed", subject or event)]
    elif found[-1:] == [("diagnosed", "")]:
        found.pop()
    if found != due:
        place = next(n for n in range(len(due) + 1) if found[n : n + 1] != due[n : n + 1])
        here.fault(f"cell {number} has {found[place : place + 1]} where {due[place : place + 1]} is due")
    elif answers:
        here.require(events[_SAMPLED]["digest"] == answers, f"cell {number} sampled other answers than were frozen")


def own_files(folder: Folder) -> set[str] | None:
    """The files that the ledger names, itself included; None if it is too damaged to say."""
    own = {LEDGER, *_FROZEN_FILES, *_FINISHED_FILES}
    try:
        for data in (line["data"] for line in _read_lines(folder)):
            own.update(data.get("files", {}).keys(), bundle_files(folder, data["path"]) if "path" in data else ())
    except (Fault, OSError, KeyError, TypeError, AttributeError):
        return None
    return own


def check_contents(ledger: Ledger, folder: Folder, findings: Findings) -> None:
    """Checks every file and bundle that the ledger names against its hash there."""
    every = ledger.superseded + ledger.lines
    vouching: list[tuple[Json, tuple[str, ...]]] = [(every[0], _FROZEN_FILES), (every[-1], _FINISHED_FILES)]
    if ledger.superseded:
        vouching.append((ledger.lines[0], (REFROZEN, STUDY_FILES[REFROZEN])))
    for line, needed in vouching:
        files = line["data"].get("files", {})
        for name in dict.fromkeys([*needed, *files]):
            with findings.guard(name):
                same = folder.sha256(name) == files.get(name)
                findings.about(name).require(same, f"differs from its hash in {LEDGER}")
    bundles = {(line["data"]["path"], line["data"]["digest"]) for line in every if "path" in line["data"]}
    for path, digest in sorted(bundles):
        with findings.guard(path), findings.verifying("Bundles that match their digests in the ledger: {}."):
            same = bundle_digest(read_bundle(folder, path)) == digest
            findings.about(path).require(same, f"differs from its digest in {LEDGER}")
