"""What devsan and Compute Sanitizer cost, as ratios to the plain program within one run.

A worker is a process that reads the name of a piece of work, repeats it for a moment and answers
with the seconds that one took. All workers of a comparison stay alive and take turns, so that the
machine's drift reaches each alike. A time is the median over their rounds, and a ratio is the
median of the ratios between neighbouring turns.
"""

import subprocess
import sys
from contextlib import ExitStack
from dataclasses import replace
from statistics import median

from bench import PEER, WORKLOADS, Bench, Command, print_table

# Two processes of one program differ by a few percent, for as long as they live.
PROCESSES = 4
ROUNDS = 10
STEPS = ["resnet-18", "transformer"]


class Worker(subprocess.Popen[str]):
    def __init__(self, bench: Bench, command: Command) -> None:
        pipe = subprocess.PIPE
        super().__init__(command, stdin=pipe, stdout=pipe, stderr=bench.log, text=True)

    def answer(self) -> float:
        assert self.stdout
        for line in self.stdout:
            if not line.startswith("========="):
                return float(line)
        raise SystemExit(f"this ended early: {self.args!r}")

    def time(self, work: str) -> float:
        print(work, file=self.stdin, flush=True)
        return self.answer()


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds > 1e-3 else f"{seconds * 1e6:.2f} µs"


def cell(rounds: list[float], plain: list[float]) -> str:
    neighbours = plain[len(plain) // len(rounds) - 1 :: len(plain) // len(rounds)]
    ratio = median(ours / base for ours, base in zip(rounds, neighbours, strict=True))
    return f"{duration(median(rounds))}, {ratio:.2f}×"


def compare(
    bench: Bench, label: str, works: list[str], plain: Command, checked: Command
) -> list[list[str]]:
    works = [work for work in works if bench.wants(work + label)]
    if not works:
        return []
    turns = [("plain", plain), ("devsan", checked)] * PROCESSES
    turns += [("peer", [*PEER, *plain])] if bench.has_peer else []
    rows = []
    with ExitStack() as stack:
        workers = [(tool, stack.enter_context(Worker(bench, command))) for tool, command in turns]
        for _, worker in workers:
            worker.answer()
        for work in works:
            times: dict[str, list[float]] = {}
            for _ in range(1 if work.startswith("first") else ROUNDS):
                for tool, worker in workers:
                    times.setdefault(tool, []).append(worker.time(work))
            print(work + label, times, file=bench.log, flush=True)
            base = times.pop("plain")
            cells = [cell(rounds, base) for rounds in times.values()]
            rows.append([work + label, duration(median(base)), *cells, "not run"][:4])
        for _, worker in workers:
            assert worker.stdin
            worker.stdin.close()
    for tool, worker in workers:
        bench.expect(tool == "peer" or worker.returncode == 0, f"{works}{label} under {tool}")
    return rows


def run(bench: Bench) -> None:
    calls = bench.nvcc("time_calls.cu", "-O2")
    steps: Command = [sys.executable, WORKLOADS / "time_steps.py"]
    uncached = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", *steps]
    # What is timed from a cold start comes first.
    works = ["launch", "allocate-launch-free-1KB"]
    works = [*(f"first-1000-{work}" for work in works), *works, "allocate-launch-free-8MB"]
    rows = compare(bench, "", works, [calls], [*bench.checked(), calls])
    # Compute Sanitizer runs out of device memory if it has to do the first steps too.
    alone, first = replace(bench, has_peer=False), [f"first-40-{model}" for model in STEPS]
    rows += compare(alone, "", first, steps, [*bench.checked(), *steps])
    rows += compare(bench, "", STEPS, steps, [*bench.checked(), *steps])
    rows += compare(bench, ", no cache", STEPS, uncached, [*bench.checked("pools=off"), *steps])
    roomy = [*bench.checked("pools=off quarantine_mb=4096"), *steps]
    rows += compare(alone, ", no cache, `quarantine_mb=4096`", STEPS, uncached, roomy)
    print_table(["work", "plain", "devsan", "Compute Sanitizer"], rows)
