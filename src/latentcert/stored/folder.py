"""The layout of a run folder, its ledger, and checking its files against their hashes."""

import json
import operator
import os
from datetime import UTC, datetime
from pathlib import Path

from latentcert.checks.arrays import Json
from latentcert.errors import InputError, IntegrityError
from latentcert.stored.digests import content_digest, file_digest, json_digest
from latentcert.stored.files import (
    read_json,
)

Entry = dict[str, Json]


def now() -> str:
    return datetime.now(UTC).isoformat(timespec="seconds")


class Ledger:
    """An event is known by its name, cell and subject, and is recorded once however often a run resumes."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self.entries: list[Entry] = []
        self._known: dict[tuple[str, int | None, str], Entry] = {}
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
        return self._known.get((event, cell, subject))

    def record(self, event: str, cell: int | None = None, subject: str = "", **data: Json) -> None:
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

    def _chained(self, body: Entry) -> Entry:
        body = body | {"previous": self.entries[-1]["hash"] if self.entries else None}
        return body | {"hash": json_digest(body)}

    def _keep(self, entry: Entry) -> None:
        self.entries.append(entry)
        self._known[entry["event"], entry["cell"], entry["subject"]] = entry


FROZEN = "frozen.json"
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
LOCK = ".lock"
PENDING = ".latentcert-pending.json"
GIT_ATTRIBUTES = ".gitattributes"
NO_CONVERSION = "* -text"

BUNDLE_FOLDERS = ("data", "fitted", "evidence", "diagnostics")
REPORT_FOLDERS = ("figures", "tables")
FINISHING = (
    *(CERTIFICATE, DOSSIER, PROVENANCE, STATEMENT, REPORT, "methods.txt", MANIFEST, SUCCESS),
    *(f"tables/{table}.{kind}" for table in ("claims", "checks", "metrics") for kind in ("csv", "tex")),
)
"""What every run ends by writing. The names of its other tables and figures depend on its results."""


def holds(file: Path, digest: str | None) -> bool:
    return digest is not None and file.is_file() and file_digest(file) == digest


def is_finished(path: Path) -> bool:
    """A `SUCCESS` that stands alone is somebody else's file."""
    return (path / SUCCESS).is_file() and any((path / name).exists() for name in (MANIFEST, CERTIFICATE))


def require_unchanged(file: Path, digest: str | None, fault: str) -> None:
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
    """Hold files of a finished run to its manifest."""
    if not is_finished(path):
        state = "is not finished. Run its study again to resume" if (path / FROZEN).exists() else "holds no run"
        raise InputError(f"{path} {state}.")
    manifest = (path / MANIFEST).read_text("utf-8", "replace") if (path / MANIFEST).is_file() else ""
    digests = {line[66:]: line[:64] for line in manifest.splitlines()}
    fault = "does not match the manifest. Run `latentcert audit` on the folder."
    for name in names:
        require_unchanged(path / name, digests.get(name), fault)


Frozen = dict[str, Json]


def read_frozen(run: Path) -> Frozen:
    if not (run / FROZEN).is_file():
        raise InputError(f"{run} holds no run. Name a folder that `latentcert run` or `freeze` wrote.")
    try:
        frozen = read_json(run / FROZEN)
        _ = (
            frozen["digest"],
            frozen["identity"]["cells"],
            frozen["study"]["title"],
            operator.index(frozen_version(frozen)),
        )
    except (ValueError, KeyError, TypeError, AttributeError):
        raise IntegrityError(f"{run / FROZEN} is damaged. Restore it, or use a new --out folder.") from None
    return frozen


def frozen_version(frozen: Frozen) -> int:
    return frozen["identity"].get("method_version", 1)
