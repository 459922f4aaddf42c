"""Telling the user how their episodes, actions and states were understood."""

from collections.abc import Mapping

import numpy as np
import polars as pl

from latentcert.checks.arrays import Array
from latentcert.checks.check import GateSettings
from latentcert.errors import listed
from latentcert.inputs.forest import REWARD, TERMINATED, leaves
from latentcert.inputs.observations import BLOCKS_ADVICE, CUT_BY, LOGGED_TIMING, Observations, describe_cuts
from latentcert.inputs.tables.table import natural

_SHOWN = 12
_LONG_EPISODE, _FEW_UNITS = 200, GateSettings().min_units
_TIMINGS = {
    "from": "Each action is read as taken from the frame in its row.",
    "to": "Each action is read as having led to the frame in its row.",
    None: "Each action lies between two frames.",
}


def understood(observations: Observations) -> list[str]:
    """Notes that tell the user how their episodes, actions and states were read."""
    rows, sizes = observations.rows, observations.trees.unique_counts().to_numpy()
    kinds = ("tree", "rows") if observations.branches else ("episode", "frames")
    state = rows.select(observations.variables)
    actions = _describe_arguments(observations) if observations.combinations else _describe_actions(rows)
    said = [_describe_sizes(sizes, *kinds), actions, _describe_state(state, observations.names)]
    timing = [] if observations.branches else [_TIMINGS[observations.timing]]
    notes = [" ".join([*said, *timing, *_describe_outcomes(rows)]), *observations.changes]
    if observations.used:
        others = listed(observations.passed_over, len(observations.passed_over)) or "none"
        notes.append(f"Columns used: {listed(observations.used, 3 * _SHOWN)}. Passed over: {others}.")
    for kind, way in (
        ("action", "as whole numbers with no last axis"),
        ("state", 'as text that is no number, such as "v0"'),
    ):
        numbers = [column for column in rows.select(pl.col(f"^{kind}_.*$")) if column.dtype != pl.String]
        if numbers and all((column == column.round()).all() for column in numbers):
            notes.append(
                f"The {kind}s are all whole numbers, and were read as numbers, with an order and a scale. If they are "
                f'labels, give them {way}, or in a table as the column "{kind}".'
            )
    if np.median(sizes) >= _LONG_EPISODE and rows.filter(split="test")["unit"].n_unique() < _FEW_UNITS:
        notes.append(
            f"Test has under {_FEW_UNITS} independent episodes, which is too few for most checks. {BLOCKS_ADVICE}"
        )
    return notes


def describe_table(table: pl.DataFrame) -> list[str]:
    """Sentences on a table of episodes that was made from a data set."""
    timing = table[LOGGED_TIMING][0] if LOGGED_TIMING in table.columns else None
    cuts = describe_cuts(table[CUT_BY], table["episode"].cast(pl.String) + "/0") if CUT_BY in table.columns else []
    return [
        _describe_sizes(table["episode"].unique_counts().to_numpy(), "episode", "frames"),
        _describe_actions(table),
        _describe_state(table.select(pl.col("^state(_.*)?$")), {}),
        _TIMINGS[timing],
        *_describe_outcomes(table),
        *cuts,
    ]


def _describe_sizes(sizes: Array, whole: str, parts: str) -> str:
    """A sentence on how many episodes or trees there are, and how long."""
    span = f"{sizes.min():,}" + (f" to {sizes.max():,}" if np.ptp(sizes) else "")
    return f"Read {len(sizes):,} {whole}{'s' * (len(sizes) > 1)} of {span} {parts}, {sizes.sum():,} in all."


def _describe_actions(rows: pl.DataFrame) -> str:
    """A sentence on whether the actions were read as labels or as numbers, and which."""
    if "action" in rows.columns:
        labels = rows["action"].drop_nulls().unique().sort().to_list()
        return f"The actions are {len(labels)} label{'s' * (len(labels) != 1)}: {listed(labels, _SHOWN)}."
    count = rows.select(pl.col("^action_.*$")).width
    return f"The actions are numbers, with {count} component{'s' * (count > 1)}."


def _describe_arguments(observations: Observations) -> str:
    """Sentences on the names and values of actions with arguments, and on the combinations that training lacks."""
    assert observations.combinations is not None
    combinations, said = observations.action_facts["combinations"], []
    for name in observations.combinations.given:
        values = [each.get(name) for each in combinations.values()]
        filled = sorted({value for value in values if value is not None}, key=natural)
        said.append(f'"{name}" is {"blank, or " * (None in values)}one of {listed(filled, _SHOWN)}')
    untrained = len(combinations) - observations.rows.filter(split="train")["action"].drop_nulls().n_unique()
    return (
        f"The actions have arguments: {'; '.join(said)}. They form {len(combinations):,} combinations, such as "
        f'"{next(iter(combinations), "")}", of which train lacks {untrained or "none"}.'
    )


def _describe_state(variables: pl.DataFrame, called: Mapping[str, str]) -> str:
    """A sentence on which of the state's variables were read as numbers, and which as labels."""
    if "state" in variables.columns:
        return f"The state is one label, with {variables['state'].n_unique():,} values."
    kinds = {
        "numbers": [called.get(column.name, column.name) for column in variables if column.dtype != pl.String],
        "labels": [called.get(column.name, column.name) for column in variables if column.dtype == pl.String],
    }
    described = "; ".join(f"as {kind}: {listed(names, _SHOWN)}" for kind, names in kinds.items() if names)
    return f"The state's variables are read {described}." if described else "There is no state."


def _describe_outcomes(rows: pl.DataFrame) -> list[str]:
    """A sentence on the rewards and one on the endings, for those that there are."""
    said = []
    if REWARD in rows.columns and len(rewards := rows[REWARD].drop_nulls().to_numpy()):
        said.append(f"The rewards run from {rewards.min():.3g} to {rewards.max():.3g}.")
    if TERMINATED in rows.columns:
        flags = rows[TERMINATED].to_numpy()
        ended = flags & leaves(rows["parent"].to_numpy()) if "parent" in rows.columns else flags
        said.append(f"The world itself ends {ended.sum():,} of the episodes.")
        if others := flags.sum() - ended.sum():
            said.append(f"Another {others:,} frames are flagged as terminated, and their episodes go on.")
    return said
