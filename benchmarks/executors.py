"""Execution's default settings on synthetic systems with hidden state, beside those of an earlier release.

`python -m benchmarks.executors --peer CHECKOUT/src` names that release's source. Without it, ours runs alone.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path
from tempfile import TemporaryDirectory
from typing import Any

import latentcert
from benchmarks.hidden_state import SYSTEMS, study

# The executors were written with seeds under this in view.
FIRST_SEED = 1_000
# The preset fixes these as the paper does. Any information rank above the chart's means the chart's.
OUR_DEFAULTS = {"chart_rank": "auto", "executor": "auto", "compiler": "auto", "information_rank": 64}


def measure(system: str, seed: int, protocol: dict[str, Any]) -> dict[str, Any]:
    """Run one whole study with whichever release is imported, and return its figures and its processor time."""
    start, options = time.process_time(), {"record": False, "progress": False}
    if system == "oscillator":
        changes = {f"protocol.{name}": value for name, value in protocol.items()} | {"seed": seed, "unseal": "always"}
        made = latentcert.run("oscillator", "run", set=changes, **options)
    else:
        given = study(system, seed)
        given["protocol"] |= protocol | {"history": 3}
        made = latentcert.certify_execution(**given, unseal="always", **options)
    return dict(made.metrics) | {"verdict": str(made.verdict), "seconds": time.process_time() - start}


def in_own_process(system: str, seed: int, protocol: dict[str, Any], source: Path) -> dict[str, Any]:
    """`measure` under the latentcert in the folder `source`, with one thread and an empty cache."""
    with TemporaryDirectory() as home:
        paths = os.pathsep.join([str(source.resolve()), str(Path(__file__).parents[1])])
        environment = os.environ | {"PYTHONPATH": paths, "LATENTCERT_HOME": home, "OMP_NUM_THREADS": "1"}
        command = [sys.executable, "-m", "benchmarks.executors", "--one", json.dumps([system, seed, protocol])]
        return json.loads(subprocess.check_output(command, env=environment, cwd=home))


def rows(options: argparse.Namespace) -> Any:
    """Yield the table's row for each system, seed and release, as it is measured."""
    shared = {"compiler_updates": 0} if options.oracle_only else {}
    for seed in options.seeds:
        for system in options.systems:
            ours = shared | (OUR_DEFAULTS if system == "oscillator" else {})
            contenders = {"ours": (ours, Path(latentcert.__file__).parents[1])}
            contenders |= {"peer": (shared, options.peer)} if options.peer else {}
            for name, (protocol, source) in contenders.items():
                got = in_own_process(system, seed, protocol, source)
                executor = f"network, {got['executor.updates']:,.0f}" if "executor.updates" in got else "state-space"
                errors = [
                    f"{got[m]:.2g}" if m in got else "" for m in ("oracle.nmse.dev", "oracle.nmse.test", "nmse.fused")
                ]
                yield [system, seed, name, executor, *errors, got["verdict"], f"{got['seconds']:.0f}"]


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--peer", type=Path)
    parser.add_argument("--systems", nargs="+", choices=[*SYSTEMS, "oscillator"], default=[*SYSTEMS, "oscillator"])
    parser.add_argument("--seeds", nargs="+", type=int, default=[FIRST_SEED])
    parser.add_argument("--oracle-only", action="store_true", help="train no compilers")
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.one:
        print(json.dumps(measure(*given.one)))
    else:
        from benchmarks.timing import hardware, print_table  # It needs today's modules, which a peer lacks.

        print(hardware("torch"), end="\n\n")
        header = ["System", "Seed", "Release", "Executor", "Oracle NMSE, dev", "test", "Fused NMSE", "Verdict", "CPU s"]
        print_table(header, rows(given))
