"""Runs every CPU benchmark, each in a process of its own, on freshly drawn shapes."""

import argparse
import os
import random
import subprocess
import sys


def sections(seed: int, quick: bool, chart: str | None) -> list[list[str]]:
    drawn = ["--seed", str(seed)]
    peers = ["peers", *drawn, *(["--chart", chart] if chart else [])]
    if quick:
        return [[*peers, "--shapes", "3"], ["interfaces", *drawn, "--shapes", "1", "--largest", "1e6"]]
    topics = [[name] for name in ("axes", "neighbours", "scaling", "sampling", "attention", "layers", "gpt2")]
    return [["core", *drawn], peers, ["interfaces", *drawn], ["losses", *drawn], *topics]


def main() -> None:
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("--quick", action="store_true", help="a few shapes of each function")
    parser.add_argument("--seed", type=int, default=random.randrange(10_000), help="repeat a run's shapes")
    parser.add_argument("--chart", help="draw the comparison with other libraries into this image")
    options = parser.parse_args()
    chosen, failed = sections(options.seed, options.quick, options.chart), []
    for number, (name, *arguments) in enumerate(chosen, 1):
        command = ["-m", f"benchmarks.{name}", *arguments]
        print(f"\n[{number}/{len(chosen)}] python {' '.join(command)}", flush=True)
        if subprocess.run([sys.executable, *command], env=os.environ | {"KERAS_BACKEND": "jax"}).returncode:
            failed.append(name)
    if failed:
        sys.exit(f"Failed: {', '.join(failed)}")


if __name__ == "__main__":
    main()
