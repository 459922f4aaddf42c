"""A finished run folder of any release, from which bundles are read and checked against the ledger."""

from collections.abc import Sequence
from pathlib import Path

from latentcert.checks.arrays import Bundle, Json
from latentcert.errors import InputError
from latentcert.stored.files import load_bundle, read_json
from latentcert.stored.folder import CERTIFICATE, FROZEN, LEDGER, Ledger, read_frozen, verify_files


class StoredRun:
    """A finished run's frozen study and stored bundles. Wherever `cell` is None, it means the first primary cell."""

    def __init__(self, path: Path) -> None:
        """Open the folder, and refuse it if it is unfinished or its frozen study or ledger was altered."""
        verify_files(path, FROZEN, LEDGER)
        self.path = path
        self.frozen = read_frozen(path)
        self.certificate: str = self.frozen["identity"]["certificate"]
        self.cells: list[Json] = self.frozen["identity"]["cells"]
        self.first_primary = next(index for index, cell in enumerate(self.cells) if cell["primary"])
        self.ledger = Ledger(path / LEDGER)
        if "models" in self.frozen["identity"]:  # Which of several models leads was not known at the freeze.
            verify_files(path, CERTIFICATE)
            self.first_primary = [cell["primary"] for cell in read_json(path / CERTIFICATE)["cells"]].index(True)

    def protocol(self, cell: int | None = None) -> dict[str, Json]:
        """Return a cell's protocol settings, as they were frozen."""
        return self.cells[self.first_primary if cell is None else cell]["protocol"]

    def bundle(self, event: str, cell: int | None = None, subject: str = "") -> Bundle:
        """Load the bundle that the ledger recorded for an event, such as `("loaded", 0, "train")`."""
        cell = self.first_primary if cell is None else cell
        places = self.places(event, cell, [subject])
        if not places:
            raise InputError(
                f'{self.path} holds no "{subject or event}" for cell {cell}. It has {len(self.cells)} cells, '
                "counted from 0, and stores a sealed part only once that is opened."
            )
        return load_bundle(places[subject])

    def places(self, event: str, cell: int | None, subjects: Sequence[str]) -> dict[str, Path]:
        """Return the folder of each subject's bundle, leaving out the subjects for which the event never happened."""
        return self.ledger.places(event, self.first_primary if cell is None else cell, subjects)
