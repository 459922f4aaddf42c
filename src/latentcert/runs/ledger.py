"""The hash-chained record of what a run did, in order."""

import json
import os
from datetime import UTC, datetime
from pathlib import Path

from latentcert.schema.base import Json
from latentcert.schema.errors import IntegrityError
from latentcert.work.digests import json_digest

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
