"""Kernels that fail under guard pages: the report is precise, and the error is the usual one."""

import signal

from bench import WORKLOADS, Bench, in_parallel, print_table

SOURCE = "with_fault.cu"
# A checked kernel would report the access itself, and leave the tracing of faults untested.
OPTIONS = "guard_pages=back trace_faults=1 detect_leaks=0 kernel_checks=off"
WAITS = ["device", "stream", "event", "copy", "query", "free"]
FAULTS = ["read", "wild", "misaligned"]
CASES = [
    *(("read", wait) for wait in WAITS),
    *((how, "stream") for how in ["wild", "misaligned", "assert", "trap", "none"]),
    ("assert", "copy"),
]
SEGFAULT = 128 + signal.SIGSEGV
ASKS_FOR_DUMP = [
    "CUDA_ENABLE_COREDUMP_ON_EXCEPTION=1",
    (
        "CUDA_COREDUMP_GENERATION_FLAGS=skip_nonrelocated_elf_images,skip_global_memory,"
        "skip_shared_memory,skip_local_memory,skip_constbank_memory,skip_abort"
    ),
]


def place(comment: str) -> str:
    lines = (WORKLOADS / SOURCE).read_text().splitlines()
    return next(f"{SOURCE}:{n}" for n, it in enumerate(lines, 1) if it.endswith(f"// {comment}"))


def run(bench: Bench) -> None:
    binary = bench.nvcc(SOURCE, "-lineinfo")

    def crashes_by_itself(case: tuple[str, str]) -> bool:
        """Whether the driver crashes in a dump that the user asks for. It does not every time."""
        runs = (bench.run(["env", *ASKS_FOR_DUMP, binary, *case]) for _ in range(10))
        return any(outcome.code == SEGFAULT for outcome in runs)

    def judge(case: tuple[str, str]) -> list[str]:
        how, wait = case
        # With no guard page, only a wild read faults.
        plain = bench.run([binary, "wild" if how == "read" else how, wait])
        outcome = bench.run([*bench.checked(OPTIONS), binary, *case])
        wanted = ["block (3,0,0), thread (37,0,0)", "faulting kernel fail", "a 1024-byte"]
        wanted += [] if how == "misaligned" else [place("inlined"), place("caller")]
        is_right = outcome.stdout == plain.stdout and not outcome.warnings
        if how in FAULTS:
            is_right &= outcome.kinds == {"device-fault"} and "2048-byte" not in outcome.stderr
            is_right &= all(text in outcome.stderr for text in wanted)
        else:
            is_right &= not outcome.kinds
        if how == "trap" and outcome.code == SEGFAULT:
            bench.expect(crashes_by_itself(case), "fault trap: only devsan makes the driver crash")
            return [how, wait, plain.stdout.strip(), "", "the driver crashed: see guard-pages.md"]
        errors = [plain.stdout.strip(), outcome.stdout.strip()]
        bench.expect(is_right, f"fault {how} {wait}: errors {errors}, {outcome}")
        return [how, wait, *errors, "as expected" if is_right else "FAILED"]

    cases = [case for case in CASES if bench.wants(f"fault {' '.join(case)}")]
    head = ["failure", "wait", "plain error", "with trace_faults", "report"]
    print_table(head, in_parallel(judge, cases))
