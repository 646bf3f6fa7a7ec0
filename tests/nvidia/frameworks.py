"""Real clients: correct ones must be unchanged and clean, and planted bugs must be found."""

import sys
from dataclasses import dataclass

from bench import WORKLOADS, Bench, Command, in_parallel, print_table

SECONDS = 150


@dataclass
class Case:
    workload: str
    """A file of `workloads/`, and its argument."""
    options: str = ""
    kinds: tuple[str, ...] = ()
    names: str = ""
    """What the report must mention."""


CASES = [
    Case("with_torch.py compile"),
    Case("with_torch.py eager"),
    Case("with_torch.py graphs"),
    Case("with_torch.py workers"),
    Case("with_torch.py share"),
    Case("with_torch.py expandable"),
    Case("with_torch.py stream-ordered"),
    Case("with_torch.py eager", "pools=off"),
    Case("with_triton.py 1000", "pools=off"),
    Case("with_triton.py 1001", "pools=off", ("buffer-overflow",), "fill_with_ones"),
    Case("with_cupy.py pooled"),
    Case("with_cupy.py 1000", "pools=off"),
    Case("with_cupy.py 1001", "pools=off", ("buffer-overflow",), "fill_with_ones"),
    Case("with_jax.py train"),
    Case("with_jax.py train", "pools=off"),
    Case("with_jax.py stream-ordered"),
    Case("with_jax.py overflow", "pools=off", ("buffer-overflow",), "fill_with_ones"),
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
    Case("with_cudart.cu fault", "", ("device-fault",), "fill_with_ones(float*, int)"),
]


def run(bench: Bench) -> None:
    cases = [case for case in CASES if bench.wants(f"{case.workload} {case.options}")]
    cudart = bench.nvcc("with_cudart.cu", "--default-stream=per-thread")

    def command(workload: str) -> Command:
        file, argument = workload.split()
        return (
            [cudart, argument]
            if file.endswith(".cu")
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
            is_right = outcome.code == 23 and case.names in outcome.stderr
            verdict = f"{', '.join(case.kinds)}; names `{case.names}`"
        else:
            reference = plain[case.workload]
            is_right = (
                outcome.code == reference.code == 0 and outcome.stdout == reference.stdout != ""
            )
            verdict = "same output, no finding"
        is_right &= outcome.kinds == set(case.kinds)
        is_right &= all("front_redzone=0" in warning for warning in outcome.warnings)
        bench.expect(is_right, f"{case.workload} {case.options}: {outcome}")
        rows.append([case.workload, case.options, verdict if is_right else "FAILED"])
    print_table(["workload", "options", "result"], rows)
