"""What the kernels do that the rewriter has checked, and what that costs."""

import sys

from bench import REPO, WORKLOADS, Bench

EXAMPLE = REPO / "target/release/examples/instrument"


def run(bench: Bench) -> None:
    if not bench.expect(EXAMPLE.is_file(), f"no {EXAMPLE}; see docs/testing.md"):
        return
    for part in filter(bench.wants, ["kinds", "loops", "speed"]):
        outcome = bench.run([sys.executable, WORKLOADS / "rewritten.py", part])
        bench.expect(outcome.code == 0, f"the rewriter's {part}: {outcome}")
        print(outcome.stdout)
