"""The files of a run, and their manifest. Every read goes through here, so none leaves the folder."""

import hashlib
import json
import os
import re
from pathlib import Path

from latentcert.audit.findings import Fault, Findings
from latentcert.schema.base import Json
from latentcert.schema.errors import InputError

MANIFEST, SUCCESS = "manifest-sha256.txt", "SUCCESS"
_SIGNS_OF_A_RUN = ("frozen.json", "ledger.jsonl", MANIFEST)
_LINE = re.compile(r"([0-9a-f]{64}) [ *](.+)")


class Folder:
    """An inventory of plain files. A name from the run is looked up in it, never joined to a path."""

    def __init__(self, root: Path, findings: Findings) -> None:
        if not any(os.path.lexists(root / name) for name in _SIGNS_OF_A_RUN):
            raise InputError(f'"{root}" is not a run folder. Give the folder that `latentcert run --out` wrote.')
        self.files: dict[str, Path] = {}
        self._hashes: dict[str, str] = {}
        self._damaged: set[str] = set()
        pending = [""]
        while pending:
            within = pending.pop()
            with findings.guard(within or "."), os.scandir(root / within) as entries:
                for entry in entries:
                    name = within + entry.name
                    if entry.is_dir(follow_symlinks=False):
                        pending.append(f"{name}/")
                    elif not entry.is_file(follow_symlinks=False):
                        findings.about(name).fault("is a link or a special file, and was not read")
                    elif name != ".lock" or entry.stat().st_size:
                        self.files[name] = Path(entry.path)

    def path(self, name: str) -> Path:
        if name not in self.files:
            raise Fault(name, "is missing from the run")
        if name in self._damaged:
            raise Fault(name, f"differs from its hash in {MANIFEST}")
        return self.files[name]

    def sha256(self, name: str) -> str:
        if name not in self._hashes:
            with self.path(name).open("rb") as stream:
                self._hashes[name] = hashlib.file_digest(stream, "sha256").hexdigest()
        return self._hashes[name]

    def text(self, name: str) -> str:
        try:
            return self.path(name).read_bytes().decode()
        except UnicodeDecodeError:
            raise Fault(name, "is not UTF-8 text") from None

    def json(self, name: str) -> Json:
        return parse_json(self.text(name), name)

    def check_manifest(self, findings: Findings) -> None:
        if SUCCESS not in self.files:
            findings.about(SUCCESS).fault("is missing, so the run is unfinished or incomplete")
        else:
            with findings.guard(SUCCESS):
                vouched = self.text(SUCCESS).removesuffix("\n") == self.sha256(MANIFEST)
                findings.about(SUCCESS).require(vouched, f"does not hold the SHA-256 of {MANIFEST}")
        listed: dict[str, str] = {}
        for number, line in enumerate(self.text(MANIFEST).removesuffix("\n").split("\n"), 1):
            match = _LINE.fullmatch(line)
            if match and match[2] not in listed:
                listed[match[2]] = match[1]
            else:
                findings.about(MANIFEST).fault(f"line {number} is not the hash of a further file")
        for name in sorted(self.files.keys() - listed.keys() - {MANIFEST, SUCCESS}):
            findings.about(name).fault(f"is not listed in {MANIFEST}")
        for name, expected in listed.items():
            with findings.guard(name):
                if self.sha256(name) != expected:
                    self._damaged.add(name)
                self.path(name)
                findings.verified("Files that match the manifest: {}.")


def parse_json(text: str, file: str) -> Json:
    def unique(pairs: list[tuple[str, Json]]) -> Json:
        # Readers differ on which of two equal keys wins, so such a file could show two verdicts.
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("an object repeats a key")
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise Fault(file, f"is not valid JSON ({error})") from None
