"""Alters a run as someone would who knows the format, and covers the traces."""

import hashlib
import json

import polars as pl
from safetensors.numpy import load_file, save_file

from latentcert.audit.folder import Folder, bundle_digest, json_digest, read_bundle
from latentcert.audit.run import audit_run


def sha256(path):
    return hashlib.sha256(path.read_bytes()).hexdigest()


def files(run):
    """Those that a hash vouches for."""
    found = (path for path in run.rglob("*") if path.is_file() and path.name != ".gitattributes")
    return sorted(path.relative_to(run).as_posix() for path in found)


def edit_json(path, change):
    value = json.loads(path.read_text())
    change(value)
    path.write_text(json.dumps(value))


def put(value, keys, new):
    """Sets what `keys` lead to. A callable is given the old value."""
    for key in keys[:-1]:
        value = value[key]
    value[keys[-1]] = new(value[keys[-1]]) if callable(new) else new


def edit(path, keys, new):
    edit_json(path, lambda value: put(value, keys, new))


def certificate(run):
    return json.loads((run / "certificate.json").read_text())


def ledger(run):
    return [json.loads(line) for line in (run / "ledger.jsonl").read_text().splitlines()]


def bundle(run, event, subject=""):
    return run / next(
        line["data"]["path"] for line in ledger(run) if (line["event"], line["subject"]) == (event, subject)
    )


def facts(folder):
    return json.loads((folder / "bundle.json").read_text())["facts"]


def edit_array(folder, name, change):
    arrays = load_file(folder / "arrays.safetensors")
    save_file(arrays | {name: change(arrays[name].copy())}, folder / "arrays.safetensors")


def read_table(folder, name):
    return pl.read_parquet((folder / json.loads((folder / "bundle.json").read_text())["tables"][name]).read_bytes())


def edit_table(folder, name, change):
    path = folder / json.loads((folder / "bundle.json").read_text())["tables"][name]
    change(pl.read_parquet(path.read_bytes())).write_parquet(path)


def nudge(value):
    return value * (1 + 1e-4)


def double(value):
    """A change beyond the sampling error of a p-value or an end of an interval."""
    return 2 * value


def first(column, change):
    value = pl.when(pl.int_range(pl.len()) == 0).then(change(pl.col(column))).otherwise(column)
    return lambda table: table.with_columns(value.alias(column))


def rewrite_manifest(run):
    names = [name for name in files(run) if name not in ("SUCCESS", "manifest-sha256.txt")]
    (run / "manifest-sha256.txt").write_text("".join(f"{sha256(run / name)}  {name}\n" for name in names))
    (run / "SUCCESS").write_text(sha256(run / "manifest-sha256.txt") + "\n")


def write_ledger(run, lines):
    previous = None
    for line in lines:
        line["previous"] = previous
        previous = line["hash"] = json_digest({key: value for key, value in line.items() if key != "hash"})
    (run / "ledger.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    rewrite_manifest(run)


def rewrite_all(run, lines=None):
    """Makes the statement, the bundles' digests, the ledger and the manifest match whatever the run now holds."""
    edit(run / "statement.intoto.json", ["predicate"], json.loads((run / "certificate.json").read_text()))
    lines, folder = lines or ledger(run), Folder(run)
    for data in (line["data"] for line in lines):
        if "path" in data:
            data["digest"] = bundle_digest(read_bundle(folder, data["path"]))
        if "files" in data:
            data["files"] = {name: sha256(run / name) for name in data["files"]}
    write_ledger(run, lines)


def forge_check(run, claim, name, change, scope=None):
    """Puts what `change` lists in place of a claim's first check of that name, in the evidence and the certificate."""

    def planted(checks):
        place = next(n for n, each in enumerate(checks) if each["name"] == name and scope in (None, each["scope"]))
        return [*checks[:place], *change(checks[place]), *checks[place + 1 :]]

    edit(bundle(run, "scored", "test") / "bundle.json", ["facts", "checks", claim], planted)
    edit(run / "certificate.json", ["claims", claim, "checks"], planted)
    rewrite_all(run)


def caught(run, *words, **options):
    """Whether the audit fails with a fault that has all these words."""
    audit = audit_run(run, **options)
    return not audit.passed and any(all(word in fault for word in words) for fault in audit.faults)
