"""Run the named benchmarks, or all of them: `python -m benchmarks [names]`."""

import argparse
import subprocess
import sys
import time

NAMES = (
    "capture",
    "sites",
    "maps",
    "workers",
    "haptic",
    "beliefs",
    "executors",
    "study",
    "estimates",
    "tall",
    "rollout",
    "episodes",
    "video",
    "resets",
    "verdicts",
    "several",
    "untrained",
    "mujoco",
    "arguments",
    "sensors",
    "other_sensors",
    "planning.foretelling",
    "planning.limits",
    "planning.rounds",
    "planning.speed",
)


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="name", help=", ".join(NAMES))
    names = parser.parse_args().names or NAMES
    if unknown := [name for name in names if name not in NAMES]:
        parser.error(f"there is no benchmark {unknown[0]}. Choose from {', '.join(NAMES)}.")
    failed = []
    for name in names:
        print(f"## {name}\n", flush=True)
        start = time.perf_counter()
        # A process each, so that none inherits another's threads, memory or patched libraries.
        if subprocess.run([sys.executable, "-m", f"benchmarks.{name}"], check=False).returncode:
            failed.append(name)
        print(f"\nThis benchmark took {time.perf_counter() - start:.0f} s.\n", flush=True)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
