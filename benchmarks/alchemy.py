"""Alchemy on SmolLM2-1.7B-Instruct, whole and in its closed subspace: `python -m benchmarks.alchemy FOLDER`."""

import sys

import latentcert
from benchmarks.timing import print_table

# Four solved training prompts. On dev they raised the model's accuracy.
PREFIX = (
    "New dye always replaces the old. The jar has yellow dye. The cup has red dye. The bowl has red dye. The "
    "bottle has green dye. The bucket has yellow dye. The pot has red dye. The glass has blue dye. Next we put "
    "blue dye in the glass. So the glass has blue dye.\n"
    "New dye always replaces the old. The bucket has blue dye. The bottle has yellow dye. The cup has red dye. "
    "The pot has no dye. The glass has no dye. The jar has blue dye. The bowl has no dye. Next we leave no dye in"
    " the pot. So the bowl has no dye.\n"
    "No container mixes two inks. The glass holds red ink. The bowl holds red ink. The pot holds red ink. The cup"
    " holds green ink. The bucket holds blue ink. The bottle holds red ink. The jar holds no ink. Then I leave "
    "the jar with no ink. Then I refill the jar with red ink. Now the jar holds red ink.\n"
    "No container mixes two inks. The bottle holds green ink. The bucket holds red ink. The bowl holds yellow "
    "ink. The glass holds green ink. The jar holds red ink. The cup holds red ink. The pot holds green ink. Then "
    "I refill the bowl with red ink. Now the bottle holds green ink.\n"
)
_SITES = ("h2", "h10", "h18", "h24")
_FIGURES = (
    *("subspace.rank", "subspace.variance", "probe.accuracy", "probe.tag_stratum.conflict", "causal.effect"),
    *("causal.flip_rate.target", "one_step.relative", "composition.relative", "composition.control.direct"),
    "composition.direct_gap",
)

if __name__ == "__main__":
    changes = {
        "source.model": "HuggingFaceTB/SmolLM2-1.7B-Instruct",
        "source.dtype": "bfloat16",
        "source.prefix": PREFIX,
        "protocol.site": "h18",
        "sweep": [{"protocol.subspace": ["whole", "closed"]}],
    }
    for cell in latentcert.run("alchemy", sys.argv[1], set=changes).cells:
        title = f"{cell.settings['protocol.subspace']}: {cell.claims['closure'].verdict}"
        figures = ([name, *(cell.metrics.get(f"site.{site}.{name}") for site in _SITES)] for name in _FIGURES)
        print_table([title, *_SITES], ([name, *(f"{v:.3g}" for v in row)] for name, *row in figures if None not in row))
