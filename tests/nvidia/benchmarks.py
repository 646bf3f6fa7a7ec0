"""What devsan and Compute Sanitizer cost, as ratios to the plain program within one run.

A worker is a process that reads the name of a piece of work, repeats it for a moment and answers
with the seconds that one took. All workers of a comparison stay alive and take turns, so that the
machine's drift reaches each alike. A time is the median over their rounds, and a ratio is the
median of the ratios between neighbouring turns.
"""

import subprocess
import sys
from contextlib import ExitStack
from statistics import median

from bench import PEER, WORKLOADS, Bench, Command, print_table

# Two processes of one program differ by a few percent, for as long as they live.
PROCESSES = 4
ROUNDS = 10
STEPS = ["resnet-18", "transformer", "gpt-decoding"]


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
    bench: Bench, works: list[str], plain: Command, modes: list[str], processes: int = PROCESSES
) -> None:
    """Prints a table with a column for each of devsan's `modes`, which are options."""
    works = [work for work in works if bench.wants(f"{work} {plain[-1]}")]
    if not works:
        return
    tools = {"plain": plain}
    builds = {"devsan": bench.devsan, **({"earlier": bench.earlier} if bench.earlier else {})}
    for mode in modes:
        for name, build in builds.items():
            tools[f"{name} {mode}".strip()] = [*bench.checked(mode, build), *plain]
    peer = {PEER[0]: [*PEER, *plain]} if bench.has_peer else {}
    turns = [*tools.items()] * processes + [*peer.items()]
    rows = []
    with ExitStack() as stack:
        workers = [(tool, stack.enter_context(Worker(bench, command))) for tool, command in turns]
        for _, worker in workers:
            worker.answer()
        for work in works:
            is_once = work.startswith("first") or work == "memory"
            # Compute Sanitizer would take minutes over a model's first steps.
            taking_part = [
                it for it in workers if it[0] in tools or not work.startswith("first-40")
            ]
            if work in STEPS:
                for worker in [worker for tool, worker in workers if tool in tools]:
                    worker.time("warm-up")
            times: dict[str, list[float]] = {}
            for _ in range(1 if is_once else ROUNDS):
                for tool, worker in taking_part:
                    times.setdefault(tool, []).append(worker.time(work))
            print(work, times, file=bench.log, flush=True)
            if work == "memory":
                cells = [f"{median(it) / 2**20:,.0f} MiB" for it in times.values()]
            else:
                base = times.pop("plain")
                cells = [duration(median(base)), *(cell(it, base) for it in times.values())]
            rows.append([work, *cells])
        for _, worker in workers:
            assert worker.stdin
            worker.stdin.close()
    for tool, worker in workers:
        bench.expect(tool in peer or worker.returncode == 0, f"{works} under {tool}")
    print_table(["work", *tools, *peer], rows)


def run(bench: Bench) -> None:
    # What is timed from a cold start comes first.
    works = ["launch", "allocate-launch-free-1KB"]
    works = [
        *(f"first-1000-{work}" for work in works),
        *works,
        "allocate-launch-free-8MB",
        "kernel",
    ]
    compare(bench, works, [bench.nvcc("time_calls.cu", "-O2")], ["", "guard_pages=back"])
    for model in STEPS:
        command: Command = [sys.executable, WORKLOADS / "time_steps.py", model]
        compare(
            bench, [f"first-40-{model}", model, "memory"], command, ["", "pools=off", "strict=1"], 3
        )
