"""How many steps actions with arguments need, beside the same actions flattened: `python -m benchmarks.arguments`.

The world is synthetic: four verbs on two of seven beakers. The rules were developed on other seeds.
"""

from collections import Counter
from collections.abc import Callable
from statistics import fmean

from benchmarks.timing import print_table
from tests.beakers import Beakers, Episodes
from tests.worlds import judge_closure

_SEEDS, _STEPS = (10, 11, 12), 3
_STUDIES: dict[str, tuple[Callable[[Beakers, int], Episodes], tuple[int, ...]]] = {
    "flattened": (lambda world, count: world.play(count), (2_400, 3_600, 4_800)),
    "arguments, a fifth in test alone": (lambda world, count: world.play(count, held_out=True), (300, 600, 900)),
    "the same, and that fifth differs": (lambda world, count: world.play(count, held_out=True, odd=True), (600,)),
}


def row(name: str, episodes: int) -> list[object]:
    played = (_STUDIES[name][0](Beakers(seed=seed), episodes) for seed in _SEEDS)
    judged = [judge_closure(each.table(flattened=name == "flattened"))[:2] for each in played]
    cells: list[object] = [name, f"{episodes * _STEPS:,}"]
    for claim, metric in (("closure", "one_step.relative"), ("combinations", "combinations.error")):
        verdicts = Counter(claims[claim].verdict for claims, _ in judged)
        errors = [metrics[metric] for _, metrics in judged if metrics.get(metric) is not None]
        said = ", ".join(f"{count} {verdict}" for verdict, count in verdicts.items())
        cells += [said, f"{fmean(errors):.2f}"] if errors else ["", ""]
    return cells


if __name__ == "__main__":
    rows = (row(name, episodes) for name, (_, sizes) in _STUDIES.items() for episodes in sizes)
    print_table(["Actions", "Steps in all splits", "`closure`", "Error", "`combinations`", "Error"], rows)
