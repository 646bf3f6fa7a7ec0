"""The test bench: running a command plain, under devsan or under Compute Sanitizer."""

from __future__ import annotations

import os
import re
import signal
import subprocess
import time
from collections.abc import Callable, Iterable, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import TextIO, TypeVar

HERE = Path(__file__).resolve().parent
REPO = HERE.parent.parent
WORKLOADS = HERE / "workloads"
PEER = ["compute-sanitizer", "--leak-check", "full"]
DETECTING = "detect_uninitialized=1"

Command = Sequence[str | Path]
Case = TypeVar("Case")
Result = TypeVar("Result")


@dataclass
class Outcome:
    code: int | None
    """As a shell gives it, or None if the time ran out."""
    stdout: str
    stderr: str

    @property
    def kinds(self) -> set[str]:
        return set(re.findall(r"ERROR: DevSanitizer: ([\w-]+)", self.stderr))

    @property
    def warnings(self) -> list[str]:
        return re.findall(r"WARNING: DevSanitizer: (.*)", self.stderr)

    def __str__(self) -> str:
        ending = "hung" if self.code is None else f"exit code {self.code}"
        return f"{ending}, findings {sorted(self.kinds)}, warnings {self.warnings}"


@dataclass
class Bench:
    devsan: Path
    scratch: Path
    log: TextIO
    only: str
    has_peer: bool
    earlier: Path | None
    """Another build of devsan, which the benchmarks time too."""
    failures: list[str] = field(default_factory=list)

    def wants(self, name: str) -> bool:
        return re.search(self.only, name) is not None

    def expect(self, holds: bool, failure: str) -> bool:
        if not holds:
            self.failures.append(failure)
        return holds

    def checked(self, options: str = "", devsan: Path | None = None) -> list[str]:
        """What goes before a command to run it under devsan."""
        return [
            "env",
            f"DEVSAN_OPTIONS=require_device=1 {options}",
            str(devsan or self.devsan),
            "run",
            "--",
        ]

    def run(self, command: Command, seconds: float = 120) -> Outcome:
        started = time.monotonic()
        pipe = subprocess.PIPE
        child = subprocess.Popen(
            command,
            stdout=pipe,
            stderr=pipe,
            cwd=self.scratch,
            errors="replace",
            process_group=0,
        )
        try:
            stdout, stderr = child.communicate(timeout=seconds)
            code = child.returncode if child.returncode >= 0 else 128 - child.returncode
        except subprocess.TimeoutExpired:
            os.killpg(child.pid, signal.SIGKILL)
            (stdout, stderr), code = child.communicate(), None
        line = " ".join(map(str, command))
        took = time.monotonic() - started
        self.log.write(f"$ {line}\n{stdout}{stderr}[exit code {code}, {took:.1f} s]\n\n")
        self.log.flush()
        return Outcome(code, stdout, stderr)

    def build(self, command: Command, name: str) -> Path:
        binary = self.scratch / name.replace("/", "_")
        outcome = self.run([*command, "-o", binary])
        if outcome.code != 0:
            raise SystemExit(f"{name} does not compile:\n{outcome.stderr}")
        return binary

    def nvcc(self, source: str, *flags: str) -> Path:
        command: Command = ["nvcc", "-g", "-arch=native", *flags, WORKLOADS / source]
        return self.build(command, Path(source).stem + "".join(flags))


def in_parallel(function: Callable[[Case], Result], cases: Iterable[Case]) -> list[Result]:
    with ThreadPoolExecutor(min(os.cpu_count() or 1, 16)) as pool:
        return list(pool.map(function, cases))


def print_table(head: Sequence[str], rows: Iterable[Sequence[str]]) -> None:
    lines = [f"| {' | '.join(row)} |" for row in [head, ["---"] * len(head), *rows]]
    print("", *lines, sep="\n", flush=True)
