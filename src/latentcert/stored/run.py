"""Reading a finished run."""

from collections.abc import Callable
from pathlib import Path
from typing import Any

import polars as pl

from latentcert.checks.arrays import Bundle
from latentcert.checks.verdicts import DEVELOPMENT
from latentcert.errors import InputError
from latentcert.method import OPEN_PARTS, Cell, Method, Opened
from latentcert.run.folder import RunFolder
from latentcert.run.steps import Step
from latentcert.run.studies import find_method
from latentcert.stored.files import load_bundle
from latentcert.stored.folder import FROZEN, LEDGER, frozen_version, read_frozen, verify_files
from latentcert.workers.scheduler import Scheduler

Rows = Callable[[Opened[Any, Any]], pl.DataFrame | None]


class StoredRun:
    def __init__(self, path: Path) -> None:
        verify_files(path, FROZEN, LEDGER)
        self.path = path
        self.frozen = read_frozen(path)
        self.version = frozen_version(self.frozen)
        self._folder = RunFolder(path)
        self.cells = self.frozen["identity"]["cells"]
        self.first_primary = next(index for index, cell in enumerate(self.cells) if cell["primary"])

    @property
    def certificate(self) -> str:
        return self.frozen["identity"]["certificate"]

    def step(self, sealed: bool) -> Step:
        """The first primary cell, as a task's item. Unless `sealed`, it holds nothing of the test rows."""
        method, index = find_method(self.certificate, self.version), self.first_primary
        frozen = self.cells[index]
        protocol, gates = method.protocol_type(**frozen["protocol"]), method.gates_type(**frozen["gates"])
        stages = method.sealed if sealed else ()
        return Step(
            self.certificate,
            self.version,
            Cell(frozen["seed"], self.frozen["identity"]["unseal"], protocol, gates),
            self._folder.places("loaded", index, (*OPEN_PARTS, *stages)),
            self._folder.place_of("fitted", index),
            self._folder.places("scored", index, (DEVELOPMENT, *stages)),
        )

    def test_rows(self, table: Callable[[Method[Any, Any]], Rows | None]) -> pl.DataFrame | None:
        """One of a method's tables of the first primary cell's test items. None where they stayed sealed."""
        step = self.step(sealed=True)
        rows = table(step.method)
        return rows(step.opened(Scheduler())) if rows and step.method.sealed[-1] in step.earlier else None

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
