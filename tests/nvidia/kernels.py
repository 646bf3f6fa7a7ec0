"""Checked kernels: each kind of bad access is found at its line, and correct ones do not change."""

import re
import sys
from pathlib import Path

from bench import (
    DETECTING,
    PEER,
    REPO,
    WORKLOADS,
    Bench,
    Command,
    Outcome,
    in_parallel,
    print_table,
)

KERNELS = REPO / "fixtures/kernels"
BUILDS = [
    ("kinds.cu", "-lineinfo -fatbin", "module"),
    ("kinds.cu", "-lineinfo -fatbin", "graph"),
    ("kinds.cu", "-lineinfo -cubin", "library"),
    ("kinds.cu", "-G -cubin", "module"),
    ("unwritten.cu", "-lineinfo -fatbin", "module"),
    ("unwritten.cu", "-lineinfo -fatbin", "graph"),
    ("hopper.cu", "-lineinfo -fatbin", "module"),
]


def marks(source: Path) -> set[tuple[str, int]]:
    lines = enumerate(source.read_text().splitlines(), 1)
    found = ((re.search(r"(?://|#) ?~ ([\w-]+)$", text), line) for line, text in lines)
    return {(mark[1], line) for mark, line in found if mark}


def findings(outcome: Outcome, source: Path) -> set[tuple[str, int]]:
    pattern = rf"ERROR: DevSanitizer: ([\w-]+).*?{re.escape(source.name)}:(\d+)"
    return {(kind, int(line)) for kind, line in re.findall(pattern, outcome.stderr, re.DOTALL)}


def compare(bench: Bench, name: str, source: Path, correct: Command, wrong: Command) -> list[str]:
    """`correct` must be clean and unchanged, and `wrong` have the findings that `source` marks."""
    checked = bench.checked(DETECTING if "unwritten" in source.name else "")
    commands = [correct, [*checked, *correct], [*checked, *wrong]]
    plain, clean, found = in_parallel(bench.run, commands)
    is_same = plain.code == clean.code == 0 and plain.stdout == clean.stdout != ""
    bench.expect(is_same and not clean.warnings, f"{name}, correct: {clean}")
    share = re.search(r"checked (\d+% of the accesses in \d+ launch\w*)", clean.stderr)
    bench.expect(share is not None, f"{name}: some launch was not checked")
    differing = findings(found, source) ^ marks(source)
    bench.expect(not differing, f"{name}: missed or unexpected: {sorted(differing)}")
    return [
        name,
        f"{len(marks(source) - differing)} of {len(marks(source))}",
        share and share[1] or "",
    ]


def run(bench: Bench) -> None:
    launch = bench.build([REPO / "fixtures/cc", "nvidia", KERNELS / "launch.c"], "launch")

    def kinds(build: tuple[str, str, str]) -> list[str]:
        file, flags, how = build
        source, name = KERNELS / file, " ".join(build)
        image = bench.build(["nvcc", "-arch=native", *flags.split(), source], name)
        names = re.findall(r"^KERNEL (\w+)", source.read_text(), re.MULTILINE)
        if bench.has_peer and build == BUILDS[0]:
            runs = in_parallel(
                lambda it: bench.run([*PEER[:1], launch, how, "16", image, it]), names
            )
            missed = [
                it for it, run in zip(names, runs, strict=True) if "Invalid" not in run.stdout
            ]
            print(f"Of {len(names)} kinds, {PEER[0]} misses {', '.join(missed)}.")
        start: Command = ["env", "HALF=1", launch] if file == "unwritten.cu" else [launch]
        correct, wrong = ([*start, how, index, image, *names] for index in ["15", "16"])
        return compare(bench, name, source, correct, wrong)

    def program(file: str) -> list[str]:
        command: Command = [sys.executable, WORKLOADS / file]
        if file.endswith(".cu"):
            command = [bench.nvcc(file, "-lineinfo")]
        return compare(bench, file, WORKLOADS / file, [*command, "correct"], [*command, "wrong"])

    jobs = [(kinds, build) for build in BUILDS if bench.wants(" ".join(build))]
    files = ["with_launches.cu", "with_cub.cu", "with_tiles.py", "with_compilers.py"]
    files += ["with_unwritten.py"]
    jobs += [(program, file) for file in files if bench.wants(file)]
    rows = in_parallel(lambda job: job[0](job[1]), jobs)
    print_table(["program", "bugs found at their lines", "checked in its correct form"], rows)
