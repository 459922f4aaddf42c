"""Actions with arguments: the values of each combination, and which combinations are held out."""

from collections import Counter
from collections.abc import Collection, Iterable, Mapping

from latentcert.audit.cell import Cell
from latentcert.audit.forest import Forest
from latentcert.audit.inference import stream_seed

Values = Mapping[str, list[str]]
"""Each combination's values, such as `verb=pour`, by its label. A blank is no value."""
_HELD_OUT_ONE_IN = 5


def values_of(part: Forest) -> Values:
    """The values of every combination of the study; empty if its actions have no arguments."""
    named = part.bundle.facts.get("combinations") or {}
    return {label: [f"{name}={value}" for name, value in own.items()] for label, own in named.items()}


def check_combinations(cell: Cell, parts: Mapping[str, Forest]) -> None:
    """Checks that the parts and the frozen study agree on the combinations, and that every action is one."""
    first = parts["train"].bundle.facts.get("combinations")
    frozen = cell.identity["inputs"].get("combinations", first)
    for name, part in parts.items():
        here = cell.about("loaded", name)
        with here.reading():
            here.equal("the fact combinations", part.bundle.facts.get("combinations"), frozen)
            if first and (unknown := sorted(set(part.action.drop_nulls().unique()) - first.keys())):
                raise here.fatal(f'the fact combinations lacks the action "{unknown[0]}"')


def by_value(values: Values, labels: Iterable[str]) -> dict[str, list[str]]:
    """Those of the combinations that have each value, with the values in sorted order."""
    found: dict[str, list[str]] = {}
    for label in labels:
        for value in values[label]:
            found.setdefault(value, []).append(label)
    return dict(sorted(found.items()))


def held_out(values: Values, trained: Collection[str], spare: Iterable[str], seed: int) -> list[str]:
    """The sorted held-out combinations: untrained ones with known values, and `spare` ones up to a fifth of all."""
    if not values:
        return []
    counts = Counter(value for label in trained for value in values[label])
    found = [label for label, own in values.items() if label not in trained and all(counts[value] for value in own)]
    left = counts.copy()
    for label in sorted(spare, key=lambda label: stream_seed(seed, "held-out", label)):
        if len(found) >= len(values) // _HELD_OUT_ONE_IN:
            break
        if all(2 * (left[value] - 1) >= counts[value] for value in values[label]):
            found.append(label)
            left.subtract(values[label])
    return sorted(found)
