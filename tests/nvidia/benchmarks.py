"""What devsan and Compute Sanitizer cost, as ratios to the plain program within one run.

A worker is a process that reads the name of a piece of work, repeats it for a moment and answers
with the seconds that one took. All workers of a comparison stay alive and take turns, so that the
machine's drift reaches each alike. A time is the median over their rounds, and a ratio is the
median of the ratios between neighbouring turns.
"""

import math
import os
import re
import signal
import subprocess
import sys
import time
from contextlib import ExitStack
from pathlib import Path
from statistics import geometric_mean, median
from threading import Timer

from bench import DETECTING, PEER, REPO, WORKLOADS, Bench, Command, in_parallel, print_table

# Two processes of one program differ by a few percent, for as long as they live.
PROCESSES = 4
ROUNDS = 10
STEPS = ["resnet-18", "transformer", "gpt-decoding"]
PEERS = {
    "memcheck": PEER,
    # It sees a tensor as unwritten only if the cache is off.
    "initcheck": ["env", "PYTORCH_NO_CUDA_MEMORY_CACHING=1", PEER[0], "--tool", "initcheck"],
}
# A peer sits out the other rounds of a piece of work once its own add up to this.
PEER_SECONDS = 2
PATIENCE = 45


class Worker(subprocess.Popen[str]):
    def __init__(self, bench: Bench, tool: str, command: Command) -> None:
        pipe = subprocess.PIPE
        super().__init__(
            command, stdin=pipe, stdout=pipe, stderr=bench.log, text=True, process_group=0
        )
        self.tool = tool

    def answer(self) -> float:
        """Infinite if it takes longer than anyone would wait, which ends the worker."""
        assert self.stdout
        impatience = Timer(PATIENCE, os.killpg, [self.pid, signal.SIGKILL])
        impatience.start()
        line = next((it for it in self.stdout if not it.startswith("=========")), "inf")
        impatience.cancel()
        if line == "inf" and self.wait() != -signal.SIGKILL:
            raise SystemExit(f"this ended early: {self.args!r}")
        return float(line)

    def time(self, work: str) -> float:
        if self.returncode is not None:
            return math.inf
        print(work, file=self.stdin, flush=True)
        return self.answer()


def duration(seconds: float) -> str:
    return f"{seconds * 1e3:.1f} ms" if seconds > 1e-3 else f"{seconds * 1e6:.2f} µs"


def cell(rounds: list[float], plain: list[float]) -> str:
    if math.inf in rounds:
        return f"no answer in {PATIENCE} s"
    stride = len(plain) // len(rounds)
    ratio = median(ours / base for ours, base in zip(rounds, plain[stride - 1 :: stride]))
    return f"{duration(median(rounds))}, {ratio:.2f}×"


def measure(workers: list[Worker], work: str) -> dict[str, list[float]]:
    ours = [worker for worker in workers if worker.tool not in PEERS]
    if work in STEPS:
        # A first step loads the kernels, which takes the peers long.
        in_parallel(lambda worker: worker.time(work), workers)
        for worker in ours:
            worker.time("warm-up")
    times: dict[str, list[float]] = {}
    for _ in range(1 if work.startswith("first") or work == "memory" else ROUNDS):
        for worker in workers:
            own = times.setdefault(worker.tool, [])
            if worker in ours or sum(own) < PEER_SECONDS:
                own.append(worker.time(work))
    return times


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
    wanted = ["memcheck", *["initcheck"] * (DETECTING in modes)] * bench.has_peer
    peers = {name: [*PEERS[name], *plain] for name in wanted}
    turns = [*tools.items()] * processes + [*peers.items()]
    rows, start = [], len(Path(bench.log.name).read_text())
    with ExitStack() as stack:
        workers = [stack.enter_context(Worker(bench, *turn)) for turn in turns]
        in_parallel(Worker.answer, workers)
        for work in works:
            times = measure(workers, work)
            print(work, times, file=bench.log, flush=True)
            if work == "memory":
                sizes = (median(it) / 2**20 for it in times.values())
                cells = [f"{size:,.0f} MiB" if size < math.inf else "" for size in sizes]
            else:
                base = times.pop("plain")
                cells = [duration(median(base)), *(cell(it, base) for it in times.values())]
            rows.append([work, *cells])
        for worker in workers:
            assert worker.stdin
            worker.stdin.close()
    for worker in workers:
        bench.expect(worker.tool in peers or worker.returncode == 0, f"{works}, {worker.tool}")
    # A kernel that ran as it is would look free.
    said = Path(bench.log.name).read_text()[start:]
    bench.expect("a kernel is not checked" not in said, f"{works} had unchecked kernels")
    print_table(["work", *tools, *peers], rows)
    return rows


def compare_kernels(bench: Bench) -> None:
    source, worker = REPO / "fixtures/kernels/common.cu", WORKLOADS / "time_kernels.py"
    image = bench.build(["nvcc", "-arch=native", "-lineinfo", "-fatbin", source], "kernels.fatbin")
    works = re.findall(r'^ +\(?"(\w+)"[,:]', worker.read_text(), re.MULTILINE)
    rows = compare(bench, works, [sys.executable, worker, image], ["", DETECTING], 1)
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
        compare(bench, [model, "memory"], command, ["", DETECTING, "pools=off", "strict=1"])
