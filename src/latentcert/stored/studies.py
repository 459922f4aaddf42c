"""Study files and frozen records of earlier releases: upgrading them, and recognising the study that they fixed."""

import copy
import json
from collections.abc import Collection, Mapping
from functools import cache
from importlib import resources

import numpy as np

from latentcert.checks.arrays import Array, Bundle, Json
from latentcert.stored.digests import array_digest, bundle_digest, json_digest

EARLIER_RELEASES = ("0.1.0", "0.2.0")

RETIRED = {
    "method_version": "A study is judged by the rules of the installed release. Drop it, or install the release that "
    "had those rules: 0.2.0 has both 1 and 2.",
    "gates.shown_change": "Its place is taken by gates.captured, which gates the check shown too. Drop it.",
    "gates.missed_effect": "Its place is taken by gates.captured, which gates the check effect_captured too. Drop it.",
    "gates.overlap": "The overlap of the logged actions is a metric now, and has no gate. Drop it.",
}
"""Each dotted key that a study can no longer have, with what took its place."""

# No one writes all of these by hand, and a run's own `study.toml` always has them.
_WRITTEN_OUT = {"format", "title", "seed", "unseal", "replicates", "gates"}


@cache
def earlier_defaults(certificate: str) -> dict[str, dict[str, Json]]:
    """The default `protocol` and `gates` of a certificate in the earlier releases, which never differed in one."""
    text = resources.files(__package__).joinpath("defaults.json").read_text("utf-8")
    return json.loads(text).get(certificate, {"protocol": {}, "gates": {}})


def upgraded_study(document: dict[str, Json], gates: Mapping[str, Json]) -> tuple[dict[str, Json], list[str]]:
    """A study file without what only an earlier release had, and a note for each setting that was dropped.

    `gates` are today's defaults. A release wrote its own defaults into a run's study file, though the user never chose
    them, so those give way to today's.
    """
    document, notes = copy.deepcopy(document), []
    for dotted, replacement in RETIRED.items():
        name, _, key = dotted.rpartition(".")
        table = document.get(name) if name else document
        if isinstance(table, dict) and key in table:
            notes.append(f"The study file's {dotted} = {table.pop(key)} was dropped. {replacement.split('. ')[0]}.")
    written = document.get("gates") if document.keys() >= _WRITTEN_OUT and "release" not in document else None
    if isinstance(written, dict) and "min_units" in written:
        for key, default in earlier_defaults(document["certificate"])["gates"].items():
            if written.get(key) == default != gates.get(key):
                del written[key]
                notes.append(f"The study file's gates.{key} = {default}, an earlier release's default, was dropped.")
    return document, notes


def changed_setting(certificate: str, old: Json, new: Json, stated: Collection[str]) -> str | None:
    """The dotted name of a setting in which today's cell departs from one that an earlier release froze, if any.

    `stated` are the dotted keys that today's study sets. One that it leaves to its default matches the old default.
    """
    for key in ("seed", "primary"):
        if old[key] != new[key]:
            return key
    defaults = earlier_defaults(certificate)
    for table in ("source", "protocol", "gates"):
        for key, value in new[table].items():
            dotted, default = f"{table}.{key}", defaults.get(table, {}).get(key)
            was = old[table].get(key, value if dotted not in stated else default)
            if was != value and (dotted in stated or was != default):
                return dotted
    return None


def same_inputs(old: Json, new: Json, answers: Bundle | None) -> bool:
    """Whether today's `inputs`, and the sampled answers of a user's code, are those that an earlier release hashed."""
    today = new | ({} if answers is None else _answer_digests(answers))
    return all(today.get(key) == value for key, value in old.items())


def _answer_digests(answers: Bundle) -> dict[str, str]:
    """The hashes by which format 1 knew a user's code, under their keys in a cell's `inputs`."""

    def digest(values: Array) -> str:
        """The digest of an array, with its values that are not finite replaced as `nan_to_num` does."""
        return array_digest(np.nan_to_num(values))

    digests: dict[str, str] = {
        name: digest(answers.arrays[name]) for name in ("model", "readout", "executor") if name in answers.arrays
    }
    if "readout" in answers.facts:
        digests["readout"] = json_digest(answers.facts["readout"])
    for key, prefix in (("predictor", "predictor"), ("answers", "compiler")):
        if each := answers.under(prefix):
            digests[key] = json_digest({name: digest(values) for name, values in each.items()})
    return digests


def earlier_part_digest(identity: Json, protocol: Json, name: str, part: Bundle) -> str:
    """The digest that the release which froze `identity` would have given this part of today's data.

    The rules of 0.1.0 stored less of the same input: no predictions of `dev`, and fewer of the measurements. Neither
    release stored the user's own names for the state columns, rewards and endings, or the entities' sessions.
    """
    unread = {"observations": ["reward", "terminated"], "entities": ["session"]}
    tables = {key: table.drop(unread.get(key, []), strict=False) for key, table in part.tables.items()}
    part = Bundle(part.arrays, tables, {key: fact for key, fact in part.facts.items() if key != "names"})
    if identity.get("method_version", 1) > 1:
        return bundle_digest(part)
    arrays = {key: array for key, array in part.arrays.items() if not key.startswith("survey/")}
    if name == "dev":
        arrays = {key: array for key, array in arrays.items() if not key.startswith("predicted/")}
    if identity["certificate"] == "substitution" and name == "dev":
        in_panels = np.isin(part.facts["queries"], np.concatenate(protocol["panels"]))
        arrays["responses"] = arrays["responses"][:, ~in_panels]
    if name == "test_responses":
        arrays.pop("repeated", None)
    return bundle_digest(Bundle(arrays, part.tables, part.facts))
