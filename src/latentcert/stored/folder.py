"""Reading a run folder: the names of its files, its ledger, its frozen record, and holding each to its hash."""

import json
import os
from collections.abc import Sequence
from datetime import UTC, datetime
from pathlib import Path

from latentcert.checks.arrays import Json
from latentcert.errors import InputError, IntegrityError
from latentcert.stored.digests import bundle_digest, content_digest, file_digest, json_digest
from latentcert.stored.files import load_bundle, read_json

FROZEN = "frozen.json"
REFROZEN = "refrozen.json"
"""Today's frozen record, in a folder whose `frozen.json` an earlier release wrote."""
STUDY = "study.toml"
PREREGISTRATION = "preregistration.txt"
LEDGER = "ledger.jsonl"
CERTIFICATE = "certificate.json"
DOSSIER = "dossier.json"
PROVENANCE = "provenance.json"
STATEMENT = "statement.intoto.json"
REPORT = "report.html"
MANIFEST = "manifest-sha256.txt"
SUCCESS = "SUCCESS"
GIT_ATTRIBUTES = ".gitattributes"
NO_CONVERSION = "* -text"

Entry = dict[str, Json]
Frozen = dict[str, Json]


class Ledger:
    """The hash-chained record of what a run did, in order.

    An event is known by its name, cell and subject, and is recorded once however often a run resumes. The event
    `refrozen` starts the run afresh, so the events before it are kept and no longer found.
    """

    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: list[Entry] = []
        self._known: dict[tuple[str, int | None, str], Entry] = {}
        self.verified: set[str] = set()
        """The bundles that are known to match their digests, by their paths in the folder."""
        content = path.read_bytes() if path.exists() else b""
        # A line without its newline was cut short by a crash, so that event never happened.
        self._length = content.rfind(b"\n") + 1
        for number, line in enumerate(content[: self._length].splitlines(), start=1):
            try:
                entry = json.loads(line)
                whole = entry == self._chained({key: entry[key] for key in entry if key != "hash"})
            except (ValueError, TypeError, AttributeError):
                whole = False
            if not whole:
                raise IntegrityError(f"{path}, line {number}: the hash chain is broken. Use a new --out folder.")
            self._keep(entry)

    def find(self, event: str, cell: int | None = None, subject: str = "") -> Entry | None:
        """The ledger's line for this event, or None if it has not happened."""
        return self._known.get((event, cell, subject))

    def every(self, event: str) -> list[Entry]:
        """The ledger's lines for this event, of any cell and subject."""
        return [entry for entry in self._known.values() if entry["event"] == event]

    def record(self, event: str, cell: int | None = None, subject: str = "", **data: Json) -> None:
        """Append an event to the ledger's file, unless it is already there."""
        if self.find(event, cell, subject):
            return
        entry = self._chained({"time": now(), "event": event, "cell": cell, "subject": subject, "data": data})
        line = (json.dumps(entry) + "\n").encode()
        with self._path.open("ab") as file:
            file.truncate(self._length)
            file.write(line)
            file.flush()
            os.fsync(file.fileno())
        self._length += len(line)
        self._keep(entry)

    def place(self, event: str, cell: int, subject: str = "") -> Path | None:
        """The folder of the bundle that an event stored, checked against its digest. None if it has not happened."""
        entry = self.find(event, cell, subject)
        if entry is None:
            return None
        inside = entry["data"]["path"]
        folder = self._path.parent / inside
        if inside not in self.verified:
            try:
                whole = bundle_digest(load_bundle(folder)) == entry["data"]["digest"]
            except Exception:  # Each file format has its own error for a damaged file.
                whole = False
            if not whole:
                raise IntegrityError(f"{folder} is not what the ledger recorded. Use a new --out folder.")
            self.verified.add(inside)
        return folder

    def places(self, event: str, cell: int, subjects: Sequence[str]) -> dict[str, Path]:
        """The folder of each subject's bundle, for the subjects that have had this event."""
        places = {subject: self.place(event, cell, subject) for subject in subjects}
        return {subject: place for subject, place in places.items() if place}

    def _chained(self, body: Entry) -> Entry:
        """The line with the hash of the last one, and then its own."""
        body = body | {"previous": self.entries[-1]["hash"] if self.entries else None}
        return body | {"hash": json_digest(body)}

    def _keep(self, entry: Entry) -> None:
        """Add a ledger entry to the copy in memory, where it can be found by event, cell and subject."""
        if entry["event"] == "refrozen":
            self._known.clear()
        self.entries.append(entry)
        self._known[entry["event"], entry["cell"], entry["subject"]] = entry


def now() -> str:
    """The present time in UTC, as a run's files write it."""
    return datetime.now(UTC).isoformat(timespec="seconds")


def read_frozen(run: Path) -> Frozen:
    """The frozen record that a run folder is judged under: `refrozen.json` if it has one, and else `frozen.json`."""
    if not (run / FROZEN).is_file():
        raise InputError(f"{run} holds no run. Name a folder that `latentcert run` or `freeze` wrote.")
    file = run / FROZEN
    try:
        frozen = read_json(file)
        if "release" not in frozen["identity"] and (run / REFROZEN).is_file():
            frozen = read_json(file := run / REFROZEN)
        _ = frozen["digest"], frozen["identity"]["cells"], frozen["study"]["title"]
    except (ValueError, KeyError, TypeError):
        raise IntegrityError(f"{file} is damaged. Restore it, or use a new --out folder.") from None
    return frozen


def frozen_release(frozen: Frozen) -> str:
    """The release that wrote a frozen record. Format 1 names none, but only 0.2.0 wrote a `method_version`."""
    return frozen["identity"].get("release") or ("0.2.0" if "method_version" in frozen["study"] else "0.1.0")


def is_finished(path: Path) -> bool:
    """Whether the folder holds a finished run. A `SUCCESS` that stands alone is somebody else's file."""
    return (path / SUCCESS).is_file() and any((path / name).exists() for name in (MANIFEST, CERTIFICATE))


def holds(file: Path, digest: str | None) -> bool:
    """Whether the file exists and has this SHA-256."""
    return digest is not None and file.is_file() and file_digest(file) == digest


def require_unchanged(file: Path, digest: str | None, fault: str) -> None:
    """Raise an `IntegrityError` that says `fault`, unless the file has this SHA-256."""
    if holds(file, digest):
        return
    if file.is_file() and content_digest(file.read_bytes().replace(b"\r\n", b"\n")) == digest:
        fault = (
            "has had its line ends converted to CRLF, as git does under core.autocrlf. Copy the run folder again, "
            f'byte for byte. From git, put the line "{NO_CONVERSION}" in its {GIT_ATTRIBUTES}, commit that file '
            "alone, and clone again."
        )
    raise IntegrityError(f"{file} {fault}")


def verify_files(path: Path, *names: str) -> None:
    """Refuse a folder that holds no finished run, or in which one of these files does not match the manifest."""
    if not is_finished(path):
        state = "is not finished. Run its study again to resume" if (path / FROZEN).exists() else "holds no run"
        raise InputError(f"{path} {state}.")
    manifest = (path / MANIFEST).read_text("utf-8", "replace") if (path / MANIFEST).is_file() else ""
    digests = {line[66:]: line[:64] for line in manifest.splitlines()}
    fault = "does not match the manifest. Run `latentcert audit` on the folder."
    for name in (*names, *([REFROZEN] if FROZEN in names and REFROZEN in digests else [])):
        require_unchanged(path / name, digests.get(name), fault)
