"""Runs feedfs, local disk and the peers that are on PATH against the simulated bucket, and prints a table."""

import argparse
import os
import shutil
import sys
import tempfile
from pathlib import Path

import accuracy
import baseline
import cluster
import endurance
import experiments
import interfaces
import layouts
import limits
import machines
import names
import preparing
import reading
import scale
import staging
import tools
import training
import writing
from results import Run

MODULES = (
    reading,
    training,
    machines,
    scale,
    limits,
    layouts,
    names,
    writing,
    preparing,
    staging,
    interfaces,
    experiments,
    cluster,
    accuracy,
    endurance,
)
USUAL = {scenario.__name__: scenario for module in MODULES for scenario in module.SCENARIOS}
SCENARIOS = USUAL | {
    scenario.__name__: scenario for scenario in (*endurance.LONG, names.ten_million, baseline.baseline)
}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument(
        "scenarios", nargs="*", metavar="SCENARIO", help=f"of {', '.join(SCENARIOS)} (default: up to faults)"
    )
    parser.add_argument("--peers", default=",".join(dict.fromkeys(tools.MOUNTS + tools.COPIERS)), help="a comma list")
    parser.add_argument("--scratch", help="a folder on the disk to measure (default: the temporary folder)")
    arguments = parser.parse_args()
    if unknown := set(arguments.scenarios) - set(SCENARIOS):
        parser.error(f"no such scenario: {', '.join(unknown)}")
    if os.geteuid() != 0:
        parser.error("run it as root, to drop the page cache")

    peers = []
    for peer in filter(None, arguments.peers.split(",")):
        if shutil.which(peer):
            peers.append(peer)
        print(f"{peer}: {tools.version(peer) if peer in peers else 'NOT FOUND, left out'}", file=sys.stderr)
    with tempfile.TemporaryDirectory(prefix="feedfs-benchmark-", dir=arguments.scratch) as scratch:
        run = Run(Path(scratch), peers)
        for name in arguments.scenarios or USUAL:
            SCENARIOS[name](run)
            run.clear()
    if run.peak_memory:
        run.record("Peak daemon memory, MB", "feedfs", run.peak_memory / 1e6)
    print(run.table())


if __name__ == "__main__":
    main()
