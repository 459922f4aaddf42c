"""Reading a finished run."""

from pathlib import Path

from latentcert.runs.folder import FROZEN, LEDGER, RunFolder, verify_files
from latentcert.runs.freezing import read_frozen
from latentcert.schema.bundle import Bundle
from latentcert.schema.errors import InputError
from latentcert.work.storage import load_bundle


class StoredRun:
    def __init__(self, path: Path) -> None:
        verify_files(path, FROZEN, LEDGER)
        self.path = path
        self.frozen = read_frozen(path)
        self._folder = RunFolder(path)
        self.cells = self.frozen["identity"]["cells"]
        self.first_primary = next(index for index, cell in enumerate(self.cells) if cell["primary"])

    def has(self, event: str, cell: int, subject: str = "") -> bool:
        return self._folder.ledger.find(event, cell, subject) is not None

    def bundle(self, event: str, cell: int | None = None, subject: str = "") -> Bundle:
        """What the ledger recorded, held to its digest. The default cell is the first primary one."""
        cell = self.first_primary if cell is None else cell
        place = self._folder.place_of(event, cell, subject)
        if place is None:
            raise InputError(
                f'{self.path} holds no "{subject or event}" for cell {cell}. It has {len(self.cells)} cells, '
                "counted from 0, and stores a sealed part only once that is opened."
            )
        return load_bundle(place)
