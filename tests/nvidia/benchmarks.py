"""What devsan and Compute Sanitizer cost, as ratios to the plain program within one run.

A worker is a process that reads the name of a piece of work, repeats it for a moment and answers
with the seconds that one took. All workers of a comparison stay alive and take turns, so that the
machine's drift reaches each alike. A time is the median over their rounds, and a ratio is the
median of the ratios between neighbouring turns.
"""

import re
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median

from bench import DETECTING, PEER, REPO, WORKLOADS, Bench, Command, in_parallel, print_table

# Two processes of one program differ by a few percent, for as long as they live.
PROCESSES = 4
ROUNDS = 10
STEPS = ["resnet-18", "transformer", "gpt-decoding"]
# It sees a tensor as unwritten only if the cache is off.
INITCHECK = ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", PEER[0], "--tool", "initcheck"]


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
) -> list[list[str]]:
    """Prints a table with a column for each of devsan's `modes`, which are options."""
    works = [work for work in works if bench.wants(f"{work} {plain[-1]}")]
    if not works:
        return []
    tools = {"plain": plain}
    builds = {"devsan": bench.devsan, **({"earlier": bench.earlier} if bench.earlier else {})}
    for mode in modes:
        for name, build in builds.items():
            tools[f"{name} {mode}".strip()] = [*bench.checked(mode, build), *plain]
    rival = INITCHECK if modes == [DETECTING] else PEER
    peer = {PEER[0]: [*rival, *plain]} if bench.has_peer else {}
    turns = [*tools.items()] * processes + [*peer.items()]
    rows, start = [], len(Path(bench.log.name).read_text())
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
    # A kernel that ran as it is would look free.
    said = Path(bench.log.name).read_text()[start:]
    bench.expect("a kernel is not checked" not in said, f"{works} had unchecked kernels")
    print_table(["work", *tools, *peer], rows)
    return rows


def compare_kernels(bench: Bench, mode: str = "") -> None:
    source, worker = REPO / "fixtures/kernels/common.cu", WORKLOADS / "time_kernels.py"
    image = bench.build(["nvcc", "-arch=native", "-lineinfo", "-fatbin", source], "kernels.fatbin")
    works = re.findall(r'^ +\(?"(\w+)"[,:]', worker.read_text(), re.MULTILINE)
    rows = compare(bench, works, [sys.executable, worker, image], [mode], 1)
    for column in list(zip(*rows, strict=True))[2:]:
        ratios = [float(cell.split()[-1].removesuffix("×")) for cell in column]
        print(f"geometric mean {geometric_mean(ratios):.2f}×, most {max(ratios):.2f}×")


def compare_runs(bench: Bench) -> None:
    """Whole runs of a compiled model. The first of each pair fills the caches of compiled code."""

    def seconds(name: str, tool: list[str]) -> str:
        caches = ["CUDA_CACHE_PATH", "TORCHINDUCTOR_CACHE_DIR", "TRITON_CACHE_DIR"]
        settings = [f"{cache}={bench.scratch / name / cache}" for cache in caches]
        program: Command = [sys.executable, WORKLOADS / "with_torch.py", "compile"]
        started = time.monotonic()
        outcome = bench.run(["env", *settings, *tool, *program])
        bench.expect(outcome.code == 0, f"a compiled model under {name}")
        return f"{time.monotonic() - started:.1f} s"

    tools = [("plain", []), ("devsan", bench.checked())]
    rows = in_parallel(lambda tool: [tool[0], seconds(*tool), seconds(*tool)], tools)
    print_table(["compiled model", "first run", "second run"], rows)


def run(bench: Bench) -> None:
    # What is timed from a cold start comes first.
    works = ["launch", "allocate-launch-free-1KB"]
    works = [
        *(f"first-1000-{work}" for work in works),
        *works,
        "allocate-launch-free-8MB",
        "kernel",
    ]
    compare(
        bench, works, [bench.nvcc("time_calls.cu", "-O2", "-lineinfo")], ["", "guard_pages=back"]
    )
    compare_kernels(bench)
    if bench.wants("compiled-model"):
        compare_runs(bench)
    for model in STEPS:
        command: Command = [sys.executable, WORKLOADS / "time_steps.py", model]
        compare(
            bench, [f"first-40-{model}", model, "memory"], command, ["", "pools=off", "strict=1"], 3
        )


def run_unwritten(bench: Bench) -> None:
    compare_kernels(bench, DETECTING)
    for model in STEPS:
        command: Command = [sys.executable, WORKLOADS / "time_steps.py", model]
        compare(bench, [model], command, [DETECTING], 3)
