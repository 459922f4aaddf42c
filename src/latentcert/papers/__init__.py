"""The two papers' studies, and a synthetic pendulum: their sources and presets. No lower layer knows of them."""

from pathlib import Path

from latentcert.runs.studies import Catalogue

CATALOGUE = Catalogue(
    sources={
        "closure": {
            "alchemy": "latentcert.papers.alchemy:Alchemy",
            "boxes": "latentcert.papers.boxes:Boxes",
            "carrier": "latentcert.papers.carrier:Carrier",
            "learned": "latentcert.papers.learned.source:Learned",
        },
        "rollout": {"pendulum": "latentcert.papers.pendulum:Pendulum"},
        "planning": {"pendulum": "latentcert.papers.pendulum:PlannedPendulum"},
        "substitution": {
            "haptic": "latentcert.papers.haptic.source:Haptic",
            "haptic-synthetic": "latentcert.papers.haptic.synthetic:SyntheticHaptic",
        },
        "execution": {
            "oscillator": "latentcert.papers.oscillator:Oscillator",
            "proposition": "latentcert.papers.oscillator:Proposition",
        },
    },
    presets=dict(sorted((file.stem, file.read_text("utf-8")) for file in Path(__file__).parent.glob("presets/*.toml"))),
)
