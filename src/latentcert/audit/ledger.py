"""Checks the ledger: its chain, its order, and the files and bundles that it vouches for."""

from dataclasses import dataclass

from latentcert.audit.digests import bundle_digest, json_digest
from latentcert.audit.findings import Fault, Findings
from latentcert.audit.folder import Folder, parse_json
from latentcert.audit.store import bundle_files, read_bundle
from latentcert.checks.arrays import Json

LEDGER = "ledger.jsonl"
DEVELOPMENT = "development"
_FROZEN_FILES = ("frozen.json", "study.toml", "preregistration.txt")
_FINISHED_FILES = ("certificate.json", "statement.intoto.json", "report.html")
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
    lines: list[Json]
    cells: list[Events]

    @property
    def recorded(self) -> bool:
        return all(line["data"]["recorded"] is True for line in self.lines if line["event"] == "unsealed")


def read_ledger(folder: Folder, cells: int, findings: Findings) -> Ledger:
    here = findings.about(LEDGER)
    lines = [parse_json(line, LEDGER) for line in folder.text(LEDGER).removesuffix("\n").split("\n")]
    by_cell: list[Events] = [{} for _ in range(cells)]
    previous = None
    with findings.verifying("Ledger events in an unbroken hash chain: {}.", len(lines)):
        for number, line in enumerate(lines, 1):
            body = {key: value for key, value in line.items() if key != "hash"}
            here.require(line["hash"] == json_digest(body), f"line {number} does not match its hash")
            here.require(line["previous"] == previous, f"line {number} does not follow the line before it")
            previous = line["hash"]
            if line["cell"] is not None:
                key = (line["event"], line["subject"])
                if line["cell"] not in range(cells) or key in by_cell[line["cell"]]:
                    raise Fault(LEDGER, f"line {number} repeats an event, or names a cell that was not frozen")
                by_cell[line["cell"]][key] = line["data"]
    return Ledger(lines, by_cell)


def check_order(ledger: Ledger, frozen: Json, sealed: tuple[str, ...], findings: Findings) -> None:
    here, lines = findings.about(LEDGER), ledger.lines
    looks = frozen["earlier_looks"]
    with findings.verifying("The ledger's order: frozen, then every cell fitted and decided, then opened."):
        if lines[-1]["event"] != "finished":
            raise Fault(LEDGER, "does not end with the event finished, so the run is unfinished")
        framing = [line["event"] for line in lines if line["cell"] is None]
        here.equal("the list of the run's own events", framing, ["frozen", *["earlier_look"] * len(looks), "finished"])
        here.require(lines[0]["event"] == "frozen", "does not begin with the event frozen")
        here.equal("the list of earlier looks", [line["data"] for line in lines[1 : 1 + len(looks)]], looks)
        for key in ("digest", "standing"):
            here.equal(f"the frozen {key}", lines[0]["data"].get(key), frozen[key])
        opening = [(event, part) for part in sealed for event in ("unsealed", "loaded", "scored", "decided")]
        for number, events in enumerate(ledger.cells):
            expected = _BEFORE_OPENING + opening * (("unsealed", sealed[0]) in events)
            found = list(events)
            if found[-1:] == [("diagnosed", "")]:
                found.pop()
            if found != expected:
                place = next(n for n in range(len(expected) + 1) if found[n : n + 1] != expected[n : n + 1])
                here.fault(f"cell {number} has {found[place : place + 1]} where {expected[place : place + 1]} is due")
        first = next((n for n, line in enumerate(lines) if line["event"] == "unsealed"), len(lines))
        late = [line for line in lines[first:] if (line["event"], line["subject"]) in _BEFORE_OPENING]
        here.require(not late, "a part was unsealed before every cell was fitted and decided")


def own_files(folder: Folder) -> set[str] | None:
    """The files that the ledger names, itself included. None if it is too damaged to say; later checks tell why."""
    own = {LEDGER, *_FROZEN_FILES, *_FINISHED_FILES}
    try:
        for line in folder.text(LEDGER).removesuffix("\n").split("\n"):
            data = parse_json(line, LEDGER)["data"]
            own.update(data.get("files", {}).keys(), bundle_files(folder, data["path"]) if "path" in data else ())
    except (Fault, OSError, KeyError, TypeError, AttributeError):
        return None
    return own


def check_contents(ledger: Ledger, folder: Folder, findings: Findings) -> None:
    for line, needed in ((ledger.lines[0], _FROZEN_FILES), (ledger.lines[-1], _FINISHED_FILES)):
        files = line["data"].get("files", {})
        for name in dict.fromkeys([*needed, *files]):
            with findings.guard(name):
                same = folder.sha256(name) == files.get(name)
                findings.about(name).require(same, f"differs from its hash in {LEDGER}")
    bundles = {(line["data"]["path"], line["data"]["digest"]) for line in ledger.lines if "path" in line["data"]}
    for path, digest in sorted(bundles):
        with findings.guard(path), findings.verifying("Bundles that match their digests in the ledger: {}."):
            same = bundle_digest(read_bundle(folder, path)) == digest
            findings.about(path).require(same, f"differs from its digest in {LEDGER}")
