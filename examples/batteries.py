"""Can a battery's voltage at rest stand in for its voltage under load? `python -m examples.batteries FOLDER`

The folder holds the PulseBat measurements (Tao and co-authors, doi:10.1038/s41467-024-54454-0) as three tables.
`load.csv` and `relax.csv` have a row for each cell (`entity`) and pulse (`query`), with the voltage at the start and
the end of that phase, less the voltage before the pulse. `entities.csv` has each one's type as its `category`, and
the physical cell as its `group`.
"""

import sys
from pathlib import Path

import latentcert


def main(folder):
    return latentcert.certify_substitution(
        {phase: Path(folder) / f"{phase}.csv" for phase in ("load", "relax")},
        Path(folder) / "entities.csv",
        protocol={"response": "load", "folds": 5},
        title="PulseBat: load and rest",
    )


if __name__ == "__main__":
    print(main(sys.argv[1]))
