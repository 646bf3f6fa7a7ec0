"""Real clients: correct ones must be unchanged and clean, and planted bugs must be found."""

import re
import sys
from dataclasses import dataclass

from bench import DETECTING, REPO, WORKLOADS, Bench, Command, in_parallel, print_table

SECONDS = 150
PARTS = 4
UNCHECKED = "strict=1 kernel_checks=off"


@dataclass
class Case:
    workload: str
    """A file of `workloads/`, and its argument."""
    options: str = ""
    kinds: tuple[str, ...] = ()
    names: str = ""
    """What the report must mention."""


def array_bug(name: str, kind: str, options: str = "strict=1") -> list[Case]:
    workload = f"array_bugs.py {name}"
    return [Case(workload, options, (kind,), "array_bugs.py:"), Case(f"{workload}-fixed", options)]


ARRAY_BUGS = [
    array_bug("long-fill", "out-of-bounds-copy", ""),
    array_bug("stale-fill", "use-after-free", ""),
    array_bug("stale-address", "use-after-free", ""),
    array_bug("unrecorded-stream", "free-in-flight", ""),
    array_bug("stale-graph", "use-after-free", ""),
    array_bug("stale-graph-after-empty-cache", "use-after-free", ""),
    array_bug("cupy-long-fill", "out-of-bounds-copy", ""),
    array_bug("cupy-stale-argument", "use-after-free", ""),
    array_bug("underflow", "buffer-underflow", ""),
    array_bug("far-write", "buffer-overflow", ""),
    array_bug("read-past-end", "out-of-bounds-read", ""),
    array_bug("read-before-start", "out-of-bounds-read", ""),
    array_bug("underflow", "buffer-underflow"),
    array_bug("far-write", "buffer-overflow"),
    array_bug("far-write", "device-fault", f"{UNCHECKED} trace_faults=1"),
    array_bug("read-past-end", "device-fault", UNCHECKED),
    array_bug("read-before-start", "device-fault", f"{UNCHECKED} guard_pages=front"),
    array_bug("stale-address", "use-after-free"),
    array_bug("unrecorded-stream", "free-in-flight"),
    array_bug("stale-graph", "use-after-free"),
    array_bug("stale-graph-after-empty-cache", "use-after-free", "pools=off"),
    array_bug("overflow-in-capture", "buffer-overflow"),
]

CASES = [
    Case("with_torch.py compile"),
    Case("with_torch.py compile-graphs"),
    Case("with_torch.py observed"),
    Case("with_torch.py limits"),
    Case("with_torch.py eager"),
    Case("with_torch.py graphs"),
    Case("with_torch.py workers"),
    Case("with_torch.py share"),
    Case("with_torch.py expandable"),
    Case("with_torch.py stream-ordered"),
    *(
        Case(f"with_torch.py {mode}", options)
        for mode in ["compile", "compile-graphs", "eager", "graphs", "workers", "limits"]
        for options in ["pools=off", "strict=1", DETECTING]
    ),
    Case("with_torch.py graphs", "pools=off memory=1"),
    Case("with_torch.py workers", "leaks=lost memory=1"),
    *(case for bug in ARRAY_BUGS for case in bug),
    Case("with_triton.py 1000", "pools=off"),
    Case("with_triton.py 1001", "pools=off", ("buffer-overflow",), "fill_with_ones"),
    Case("with_cupy.py 1000"),
    Case("with_cupy.py 1001", "", ("buffer-overflow",), ".cu:2 in fill_with_ones"),
    Case("with_cupy.py 1000", "strict=1"),
    Case("with_cupy.py 1000", "pools=off"),
    Case("with_cupy.py 1001", "pools=off", ("buffer-overflow",), "fill_with_ones"),
    Case("with_numba.py 1000"),
    Case("with_numba.py 1000", "strict=1"),
    Case("with_numba.py 1001", "pools=off", ("buffer-overflow",), "with_numba.py:"),
    Case("with_jax.py train"),
    Case("with_jax.py train", "strict=1"),
    Case("with_jax.py train", "pools=off"),
    Case("with_jax.py stream-ordered"),
    Case("with_jax.py overflow", "pools=off", ("buffer-overflow",), "fill_with_ones"),
    Case("with_nvtx.cu correct"),
    Case("with_nvtx.cu stale", "", ("use-after-free",), "nvtxMemHeapReset"),
    Case("with_cudart.cu correct"),
    Case(
        "with_cudart.cu overflow",
        "",
        ("buffer-overflow",),
        "fill_with_ones(float*, int)",
    ),
    Case(
        "with_cudart.cu stale-argument",
        "",
        ("use-after-free",),
        "fill_with_ones(float*, int)",
    ),
    Case("with_cudart.cu stale-free", "", ("double-free",), "with_cudart.cu:"),
    Case("with_cudart.cu leak", "", ("leak",), "with_cudart.cu:"),
    Case("with_cudart.cu late-free"),
    Case("with_cudart.cu reset", "", ("leak", "use-after-shutdown"), "with_cudart.cu:"),
    Case(
        "with_cudart.cu fault",
        "kernel_checks=off",
        ("device-fault",),
        "fill_with_ones(float*, int)",
    ),
]


def run(bench: Bench) -> None:
    cases = [case for case in CASES if bench.wants(f"{case.workload} {case.options}")]
    programs = {
        "with_cudart.cu": bench.nvcc("with_cudart.cu", "--default-stream=per-thread"),
        "with_nvtx.cu": bench.nvcc("with_nvtx.cu"),
    }

    def command(workload: str) -> Command:
        file, argument = workload.split()
        return (
            [programs[file], argument]
            if file in programs
            else [sys.executable, WORKLOADS / file, argument]
        )

    correct = list(dict.fromkeys(case.workload for case in cases if not case.kinds))
    commands = [[*bench.checked(case.options), *command(case.workload)] for case in cases]
    # Python processes start slowly, so the plain runs do not wait for the checked ones.
    outcomes = in_parallel(lambda it: bench.run(it, SECONDS), [*map(command, correct), *commands])
    plain = dict(zip(correct, outcomes, strict=False))

    rows = []
    for case, outcome in zip(cases, outcomes[len(correct) :], strict=True):
        if case.kinds:
            is_right = outcome.code != 0 and case.names in outcome.stderr
            verdict = f"{', '.join(case.kinds)}; names `{case.names}`"
        else:
            reference = plain[case.workload]
            is_right = (
                outcome.code == reference.code == 0 and outcome.stdout == reference.stdout != ""
            )
            verdict = "same output, no finding"
        is_right &= outcome.kinds == set(case.kinds)
        is_right &= not outcome.warnings
        bench.expect(is_right, f"{case.workload} {case.options}: {outcome}")
        rows.append([case.workload, case.options, verdict if is_right else "FAILED"])
    print_table(["workload", "options", "result"], rows)
    if bench.wants("sharing"):
        sharing = bench.run([*bench.checked("pools=off"), *command("with_torch.py share")])
        bench.expect("devsan: under pools=off" in sharing.stderr, f"sharing: {sharing}")
    if bench.wants("manual"):
        run_manual(bench)
    if bench.wants("pytest"):
        run_pytest(bench)


def run_manual(bench: Bench) -> None:
    """Each line that is shown of the example's report is printed."""
    example = REPO / "docs/example.py"
    outcome = bench.run([*bench.checked("strip_path_prefix=docs/"), sys.executable, example])
    for page in ["README.md", "docs/python.md"]:
        report, *_ = code_blocks(page, "text")
        lines = [line.strip().strip(".") for line in report.splitlines()]
        is_right = all(part in outcome.stderr for line in lines for part in line.split("..."))
        bench.expect(is_right and outcome.kinds == {"buffer-overflow"}, f"{page}: {outcome}")


def code_blocks(page: str, language: str) -> list[str]:
    return re.findall(rf"```{language}\n(.*?)```", (REPO / page).read_text(), re.DOTALL)


def run_pytest(bench: Bench) -> None:
    plugin = ["env", f"PYTHONPATH={REPO}/src/integrations", sys.executable, "-m", "pytest"]
    flags = ["-p", "pytest_devsan", "-p", "no:cacheprovider", "--devsan", "--devsan-arrays"]
    outcome = bench.run([*bench.checked("strict=1"), *plugin, *flags, WORKLOADS / "test_arrays.py"])
    failed = re.findall(r"^(?:FAILED|ERROR) \S*::(\S+)", outcome.stdout, re.MULTILINE)
    expected = {"test_bug_leak[torch]", "test_bug_leak[cupy]", "test_bug_fault"}
    bench.expect(set(failed) == expected and "1 skipped" in outcome.stdout, f"pytest: {failed}")

    flags += ["-k", "not fault"]
    outcome = bench.run([*bench.checked(), *plugin, *flags, WORKLOADS / "test_arrays.py"])
    failed = re.findall(r"^(?:FAILED|ERROR) \S*::(\S+)", outcome.stdout, re.MULTILINE)
    bench.expect(
        set(failed) == expected - {"test_bug_fault"}, f"pytest with the pools on: {failed}"
    )


def run_operators(bench: Bench) -> None:
    """Every sample of PyTorch's own table of operators, in two orders."""
    modes = [it for it in ["pools=auto", "pools=off", "strict=1", DETECTING] if bench.wants(it)]
    runs = [(mode, seed) for mode in modes for seed in [1, 2]]
    parts = [(mode, f"{seed}-{part}-{PARTS}") for mode, seed in runs for part in range(PARTS)]
    command: Command = [sys.executable, WORKLOADS / "operators.py"]
    outcomes = in_parallel(
        lambda it: bench.run([*bench.checked(it[0]), *command, it[1]], 400), parts
    )
    rows = []
    for part, outcome in zip(parts, outcomes, strict=True):
        is_right = bench.expect(outcome.code == 0 and not outcome.warnings, f"{part}: {outcome}")
        rows.append([*part, outcome.stdout.strip() if is_right else "FAILED"])
    print_table(["options", "order and part", "result"], rows)
