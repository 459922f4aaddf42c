"""Arguments and options that several commands share."""

from pathlib import Path
from typing import Annotated

from typer import Argument, Option

from latentcert.work.folders import user_path

Study = Annotated[str, Argument(metavar="STUDY", help="A TOML file, or a preset's name.", show_default=False)]
Run = Annotated[Path, Argument(metavar="RUN", parser=user_path, help="A finished run folder.", show_default=False)]
Changes = Annotated[
    list[str] | None, Option("--set", metavar="KEY=VALUE", help="Change a dotted key of the study. Repeatable.")
]
Follows = Annotated[
    Path | None, Option(metavar="RUN", parser=user_path, help="An earlier run that this study builds on.")
]
Workers = Annotated[int, Option(min=1, metavar="N", help="Worker processes on this machine.")]
Device = Annotated[str, Option(help="Where models run, such as cpu or cuda.")]
Ray = Annotated[str | None, Option(metavar="ADDRESS", help="A Ray cluster to work on.")]
AsJson = Annotated[bool, Option("--json", help="Print JSON, and nothing else, on standard output.")]
