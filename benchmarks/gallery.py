"""Draw the manual's figures again: `python -m benchmarks.gallery DATA`, where DATA holds tomita, qube and pulsebat."""

import shutil
import sys
from pathlib import Path
from tempfile import TemporaryDirectory

import latentcert
from examples import batteries, qube, tomita

PICTURES = Path(__file__).parents[1] / "docs" / "pictures"


def keep(certificate, figure, name):
    """Print a certificate, and copy one of its figures into the docs' pictures under `name`."""
    print(f"{name}:\n{certificate}\n")
    shutil.copyfile(certificate.path / "figures" / f"{figure}.svg", PICTURES / f"{name}.svg")


if __name__ == "__main__":
    data = Path(sys.argv[1])
    five, six = tomita.main(data / "tomita", [5, 6])
    keep(five, "gates", "tomita-5")
    keep(six, "gates", "tomita-6")
    keep(qube.main(data / "qube")[1], "captured", "qube")
    keep(batteries.main(data / "pulsebat"), "gates", "batteries")
    with TemporaryDirectory() as folder:
        keep(latentcert.run("alchemy", folder), "gates", "alchemy")
