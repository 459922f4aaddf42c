"""The files of a run, and their manifest. Every read goes through here, so none leaves the folder."""

import hashlib
import json
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

from latentcert.audit.findings import Fault, Findings
from latentcert.checks.arrays import Json
from latentcert.errors import InputError

MANIFEST, SUCCESS = "manifest-sha256.txt", "SUCCESS"
_SIGNS_OF_A_RUN = ("frozen.json", "ledger.jsonl", MANIFEST)
_GIT_ATTRIBUTES = ".gitattributes"
_BINARY = (".npy", ".parquet", ".safetensors")
_LINE = re.compile(r"([0-9a-f]{64}) [ *](.+)")


class Folder:
    """An inventory of plain files. A name from the run is looked up in it, never joined to a path."""

    def __init__(self, root: Path) -> None:
        if not any(os.path.lexists(root / name) for name in _SIGNS_OF_A_RUN):
            raise InputError(f'"{root}" is not a run folder. Give the folder that `latentcert run --out` wrote.')
        self.files: dict[str, Path] = {}
        self._unread: dict[str, str] = {}
        self._hashes: dict[str, str] = {}
        self._damaged: set[str] = set()
        pending = [""]
        while pending:
            within = pending.pop()
            try:
                with os.scandir(root / within) as entries:
                    for entry in entries:
                        name = within + entry.name
                        if entry.is_dir(follow_symlinks=False):
                            pending.append(f"{name}/")
                        elif not entry.is_file(follow_symlinks=False):
                            self._unread[name] = "is a link or a special file, and was not read"
                        elif name != ".lock" or entry.stat().st_size:
                            self.files[name] = Path(entry.path)
            except OSError as error:
                self._unread[within.removesuffix("/") or "."] = f"cannot be listed ({error.strerror})"

    def path(self, name: str) -> Path:
        if name not in self.files:
            for place, why in self._unread.items():
                if place == "." or f"{name}/".startswith(f"{place}/"):
                    raise Fault(place, why)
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

    def check_line_ends(self, own: set[str] | None, findings: Findings) -> bool:
        """Whether they are as written. A conversion changes every text file, which would be as many faults."""
        converted = []
        with suppress(Fault, OSError):
            lines = map(_LINE.fullmatch, self.text(MANIFEST).replace("\r\n", "\n").split("\n"))
            hashes = {line[2]: line[1] for line in lines if line and (own is None or line[2] in own)}
            with suppress(Fault):
                hashes[MANIFEST] = self.text(SUCCESS).strip()
            for name in sorted(hashes.keys() & self.files.keys()):
                if not name.endswith(_BINARY) and self.sha256(name) != hashes[name]:
                    restored = self.path(name).read_bytes().replace(b"\r\n", b"\n")
                    if hashlib.sha256(restored).hexdigest() == hashes[name]:
                        converted.append(name)
        if converted:
            findings.about(converted[0] + f" and {len(converted) - 1} more" * (len(converted) > 1)).fault(
                "the line ends were converted to CRLF, as git does under core.autocrlf. Copy the run folder again, "
                f'byte for byte. From git, put the line "* -text" in its {_GIT_ATTRIBUTES}, commit that file '
                "alone, and clone again"
            )
        return not converted

    def check_manifest(self, own: set[str] | None, findings: Findings) -> None:
        """`own` is what the ledger names. Where that cannot be read, all that the manifest lists counts."""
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
        own = set(listed) if own is None else own
        for name in sorted((own & self.files.keys()) - listed.keys()):
            findings.about(name).fault(f"is not listed in {MANIFEST}")
        for name in (name for name in listed if name in own):
            with findings.guard(name):
                if self.sha256(name) != listed[name]:
                    self._damaged.add(name)
                self.path(name)
                findings.verified("Files that match the manifest: {}.")

    def others(self, own: set[str]) -> list[str]:
        """What lies in the folder and is no part of the run."""
        known = {MANIFEST, SUCCESS, *own, *(str(parent) for name in own for parent in PurePosixPath(name).parents)}
        with suppress(Fault, OSError):
            if self.text(_GIT_ATTRIBUTES).split() == ["*", "-text"]:
                known.add(_GIT_ATTRIBUTES)
        return sorted({*self.files, *self._unread} - known)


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
