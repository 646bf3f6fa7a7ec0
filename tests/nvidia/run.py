#!/usr/bin/env python3
"""Tests devsan on a real NVIDIA GPU, beside Compute Sanitizer, and prints Markdown tables."""

import argparse
import shutil
import sys
import tempfile
from pathlib import Path

import benchmarks
import faults
import frameworks
import kernels
from bench import REPO, Bench

PARTS = {
    "faults": faults.run,
    "frameworks": frameworks.run,
    "operators": frameworks.run_operators,
    "kernels": kernels.run,
    "benchmarks": benchmarks.run,
}


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("parts", nargs="*", metavar="PART", help=f"{', '.join(PARTS)}; default all")
    parser.add_argument("--devsan", type=Path, default=REPO / "target/release/devsan")
    parser.add_argument("--earlier", type=Path, help="another devsan for the benchmarks to time")
    parser.add_argument("--log", type=Path, default=Path("nvidia.log"), help="gets all output")
    parser.add_argument("--only", default="", metavar="REGEX", help="run the cases that match")
    parser.add_argument("--no-peer", action="store_true", help="leave Compute Sanitizer out")
    arguments = parser.parse_args()
    for part in set(arguments.parts) - set(PARTS):
        parser.error(f"no part '{part}'; there are: {', '.join(PARTS)}")
    if not arguments.devsan.is_file():
        parser.error(f"no {arguments.devsan}; run cargo build --release, or give --devsan")
    for tool in ["nvidia-smi", "nvcc"] + ([] if arguments.no_peer else ["compute-sanitizer"]):
        if not shutil.which(tool):
            parser.error(f"no {tool} on the PATH; this needs an NVIDIA GPU and a CUDA 13 toolkit")

    with tempfile.TemporaryDirectory() as scratch, arguments.log.open("w") as log:
        devsan, has_peer = arguments.devsan.resolve(), not arguments.no_peer
        earlier = arguments.earlier and arguments.earlier.resolve()
        bench = Bench(devsan, Path(scratch), log, arguments.only, has_peer, earlier)
        gpu = bench.run(["nvidia-smi", "--query-gpu=name,driver_version", "--format=csv,noheader"])
        print(gpu.stdout, end="")
        for part in arguments.parts or PARTS:
            PARTS[part](bench)
    for failure in bench.failures:
        print(f"FAILED: {failure}")
    print(f"{len(bench.failures)} failed; the output of every run is in {arguments.log}")
    return 1 if bench.failures else 0


if __name__ == "__main__":
    sys.exit(main())
