"""Reads a run folder: its files, manifest, bundles and digests. Every read goes through here, so none leaves it."""

import hashlib
import json
import math
import os
import re
from contextlib import suppress
from pathlib import Path, PurePosixPath

import numpy as np
import polars as pl
import rfc8785
from safetensors import SafetensorError
from safetensors.numpy import load_file

from latentcert.audit.findings import Fault, Findings
from latentcert.checks.arrays import Array, Bundle, Json, row_blocks
from latentcert.errors import InputError

MANIFEST, SUCCESS = "manifest-sha256.txt", "SUCCESS"
_SIGNS_OF_A_RUN = ("frozen.json", "ledger.jsonl", MANIFEST)
_GIT_ATTRIBUTES = ".gitattributes"
_BINARY = (".npy", ".parquet", ".safetensors")
_LINE = re.compile(r"([0-9a-f]{64}) [ *](.+)")


class Folder:
    """The inventory of a run's plain files. A name from the run is looked up in it, never joined to a path."""

    def __init__(self, root: Path) -> None:
        """Lists the folder's files, without following links. A folder that is no run is an `InputError`."""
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
        """The path of one of the run's files. One that is missing, or differs from the manifest, is a fault."""
        if name not in self.files:
            for place, why in self._unread.items():
                if place == "." or f"{name}/".startswith(f"{place}/"):
                    raise Fault(place, why)
            raise Fault(name, "is missing from the run")
        if name in self._damaged:
            raise Fault(name, f"differs from its hash in {MANIFEST}")
        return self.files[name]

    def sha256(self, name: str) -> str:
        """A file's SHA-256, in hexadecimal."""
        if name not in self._hashes:
            with self.path(name).open("rb") as stream:
                self._hashes[name] = hashlib.file_digest(stream, "sha256").hexdigest()
        return self._hashes[name]

    def text(self, name: str) -> str:
        """A file's content as UTF-8 text."""
        try:
            return self.path(name).read_bytes().decode()
        except UnicodeDecodeError:
            raise Fault(name, "is not UTF-8 text") from None

    def json(self, name: str) -> Json:
        """A file's content, parsed as JSON."""
        return parse_json(self.text(name), name)

    def check_line_ends(self, own: set[str] | None, findings: Findings) -> bool:
        """Whether the text files' line ends are as written. A conversion to CRLF gives one fault for all."""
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
        """Checks `SUCCESS`, and each of the run's `own` files against the manifest.

        `own` is what the ledger names. Where that is None, all that the manifest lists counts.
        """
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
        """The names of the files that lie in the folder and are no part of the run."""
        known = {MANIFEST, SUCCESS, *own, *(str(parent) for name in own for parent in PurePosixPath(name).parents)}
        with suppress(Fault, OSError):
            if self.text(_GIT_ATTRIBUTES).split() == ["*", "-text"]:
                known.add(_GIT_ATTRIBUTES)
        return sorted({*self.files, *self._unread} - known)


def parse_json(text: str, file: str) -> Json:
    """Parses the JSON text of a file. Invalid text, or a key that is given twice, is a fault."""

    def unique(pairs: list[tuple[str, Json]]) -> Json:
        """Makes a dictionary of an object's pairs, and refuses a repeated key."""
        # Readers differ on which of two equal keys wins, so such a file could show two verdicts.
        if len(found := dict(pairs)) < len(pairs):
            raise ValueError("an object repeats a key")
        return found

    try:
        return json.loads(text, object_pairs_hook=unique)
    except (ValueError, RecursionError) as error:
        raise Fault(file, f"is not valid JSON ({error})") from None


def bundle_files(folder: Folder, path: str) -> set[str]:
    """The paths of all the files of the bundle at `path`, within the run folder."""
    index = folder.json(f"{path}/bundle.json")
    return {f"{path}/{file}" for file in ("bundle.json", *index["arrays"].values(), *index["tables"].values())}


def read_bundle(folder: Folder, path: str) -> Bundle:
    """Reads the bundle at that path in the run, with its large arrays memory-mapped."""
    index = folder.json(f"{path}/bundle.json")
    packed: dict[str, dict[str, Array]] = {}
    arrays, tables = {}, {}
    file = f"{path}/bundle.json"
    try:
        for name, short in index["arrays"].items():
            file = f"{path}/{short}"
            if file.endswith(".npy"):
                # A memory map cannot hold objects, so nothing is unpickled.
                arrays[name] = np.asarray(np.lib.format.open_memmap(folder.path(file), mode="r"))
                continue
            if file not in packed:
                packed[file] = load_file(folder.path(file))
            arrays[name] = packed[file][name]
        for name, short in index["tables"].items():
            file = f"{path}/{short}"
            tables[name] = pl.read_parquet(folder.path(file).read_bytes())
    except (ValueError, KeyError, TypeError, OSError, SafetensorError, pl.exceptions.PolarsError) as error:
        raise Fault(file, f"cannot be read ({type(error).__name__}: {str(error)[:200]})") from None
    return Bundle(arrays, tables, index["facts"])


def json_digest(value: Json) -> str:
    """The SHA-256 of a JSON value's canonical (RFC 8785) form."""
    return hashlib.sha256(rfc8785.dumps(value)).hexdigest()


def array_digest(array: Array) -> str:
    """The SHA-256 of an array's dtype, shape and values."""
    state = hashlib.sha256(f"{array.dtype.name}|{','.join(map(str, array.shape))}|".encode())
    rows = np.atleast_1d(array)
    for block in row_blocks(len(rows), math.prod(rows.shape[1:])):
        state.update(rows[block].astype(array.dtype.newbyteorder("<"), copy=False).tobytes())
    return state.hexdigest()


def directions_digest(directions: Array) -> str:
    """The digest of a subspace's given directions, as a study's identity holds it."""
    return f"sha256:{array_digest(directions.astype(np.float64).reshape(len(directions), -1))}"


def column_digest(column: pl.Series) -> str:
    """The SHA-256 of a column's nulls and values."""
    state = hashlib.sha256(column.is_null().to_numpy().astype(np.uint8).tobytes())
    if column.dtype == pl.String:
        text = column.fill_null("")
        state.update(text.str.len_bytes().to_numpy().astype("<i8").tobytes())
        for start in range(0, len(text), 50_000):
            state.update(text.slice(start, 50_000).str.join("").item().encode())
    else:
        state.update(column.cast(pl.Float64).fill_null(0).to_numpy().astype("<f8").tobytes())
    return state.hexdigest()


def table_digest(table: pl.DataFrame) -> str:
    """The digest of a table's column names and their digests."""
    return json_digest({column.name: column_digest(column) for column in table})


def bundle_digest(bundle: Bundle) -> str:
    """The digest of a bundle's arrays, tables and facts."""
    arrays = {name: array_digest(array) for name, array in bundle.arrays.items()}
    tables = {name: table_digest(table) for name, table in bundle.tables.items()}
    return json_digest({"arrays": arrays, "tables": tables, "facts": bundle.facts})
