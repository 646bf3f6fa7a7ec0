"""The programs of `fixtures/` on the real driver, and what Compute Sanitizer makes of them.

`beyond/` holds bugs that devsan is known to miss with default options, so that the comparison shows
both sides. Guard pages find some of them, and the correct programs run with guard pages too.
"""

from __future__ import annotations

import re
from pathlib import Path

from bench import HERE, PEER, REPO, Bench, Command, Outcome, in_parallel, print_table

FIXTURES = REPO / "fixtures"
HEADER = (FIXTURES / "include/gpu_cuda.h").read_text()
FEATURES = {"execution", *map(str.lower, re.findall(r"#define GPU_HAS_(\w+)", HEADER))}
SECONDS = 40
FOUND_BY_GUARD_PAGES = {"beyond/kernel-read", "beyond/write-over-redzone"}
UNGUARDED = "have redzones and no guard pages"

# The headlines of Compute Sanitizer. "API error" only repeats an error code of the driver.
PEER_SAYS = {
    "invalid access": r"Invalid __\w+__ |[Uu]se-after-free|Malloc/Free|out of bounds",
    "leak": r"Leaked [\d,]+ bytes",
    "API error": r"Program hit|CUDA API [Ee]rror",
}


class Program:
    """A source file, and what its comments ask for: see docs/testing.md."""

    def __init__(self, source: Path) -> None:
        self.source = source
        self.is_beyond = source.is_relative_to(HERE)
        self.name = str(source.relative_to(HERE if self.is_beyond else FIXTURES).with_suffix(""))
        self.text = source.read_text()
        self.kinds = set(" ".join(re.findall(r"//~(.*)", self.text)).split())

    def directive(self, key: str) -> list[str]:
        return [value.strip() for value in re.findall(rf"(?m)^//@ {key}\b:?(.*)", self.text)]

    def words(self, key: str) -> list[str]:
        return " ".join(self.directive(key)).split()

    def suits_hardware(self) -> bool:
        stacks, needs = self.words("stacks") or ["cuda"], set(self.words("needs"))
        return "cuda" in stacks and needs <= FEATURES and not self.directive("vram-mb")

    def build(self, bench: Bench, *flags: str) -> tuple[Command, Path]:
        """The environment that it runs in, and the binary."""
        compiler = "g++" if self.source.suffix == ".cpp" else "gcc"
        binding = ["-DGPU_DLSYM"] if self.words("binding") == ["dlsym"] else []
        cc: Command = [
            "env",
            f"CC={compiler}",
            FIXTURES / "cc",
            "nvidia",
            self.source,
            *flags,
        ]
        cc = [*cc, *binding, *self.words("cflags")]
        if self.source.parent.parent == FIXTURES:
            cc = [*cc, "-DGPU_SHARED", "-UGPU_API_CUDA", bench.scratch / "libgpu.so"]
        name, environment = self.name + "".join(flags), ["env", *self.directive("env")]
        for how in self.directive("library"):
            library = bench.build([*cc, "-DLIBRARY", "-shared", "-fPIC"], f"{name}.so")
            environment.append(f"LIBRARY={library}")
            cc = [*cc, library] if how == "linked" else cc
        return environment, bench.build(cc, name)

    def check(
        self, bench: Bench, built: tuple[Command, Path], kinds: set[str], guard: str = ""
    ) -> Outcome:
        """Runs it under devsan, and records a failure unless exactly `kinds` are found."""
        environment, binary = built
        options = " ".join([guard, *self.directive("options")])
        outcome = bench.run([*environment, *bench.checked(options), binary], SECONDS)
        own_code = self.words("exit") if kinds == self.kinds else []
        is_for_cuda = len(own_code) == 1 or "cuda" in own_code
        code = int(own_code[0]) if is_for_cuda else 23 if kinds else 0
        excuses = self.directive("warns") + ([UNGUARDED] if guard else [])
        is_quiet = all(any(text in line for text in excuses) for line in outcome.warnings)
        is_right = outcome.kinds == kinds and outcome.code == code and is_quiet
        bench.expect(is_right, f"{binary.name} {guard}: {outcome}")
        return outcome


def peer_verdict(bench: Bench, built: list[tuple[Command, Path]]) -> str:
    """What it says of the failing program and not of the twin."""
    if not bench.has_peer:
        return "not run"
    bad = bench.run([*built[0][0], *PEER, built[0][1]], SECONDS)
    if bad.code is None:
        return "hangs"
    twin = bench.run([*built[1][0], *PEER, built[1][1]], SECONDS)
    said = [
        verdict
        for verdict, pattern in PEER_SAYS.items()
        if len(re.findall(pattern, bad.stdout)) > len(re.findall(pattern, twin.stdout))
    ]
    return ", ".join(said) or "nothing"


def run(bench: Bench) -> None:
    def judge(program: Program) -> list[str] | None:
        built = program.build(bench)
        outcome = program.check(bench, built, set() if program.is_beyond else program.kinds)
        if not program.kinds:
            if not program.directive("unguarded"):
                program.check(bench, built, set(), "guard_pages=back")
            return None
        # The warm-up's own allocations would be the ones to fail.
        if not program.is_beyond and "fail_alloc" not in " ".join(program.directive("options")):
            program.check(bench, ([*built[0], "GPU_WARM_UP=2000"], built[1]), program.kinds)
        twin = program.build(bench, "-DTWIN")
        program.check(bench, twin, set())
        found = ", ".join(sorted(outcome.kinds)) or "nothing"
        if program.name in FOUND_BY_GUARD_PAGES:
            guard = "guard_pages=back guard_align=1"
            kinds = program.check(bench, built, {"device-fault"}, guard).kinds
            program.check(bench, twin, set(), guard)
            found += f"; with guard pages, {', '.join(sorted(kinds)) or 'nothing'}"
        return [
            program.name.removeprefix("fail/"),
            found,
            peer_verdict(bench, [built, twin]),
        ]

    libgpu = FIXTURES / "include/libgpu.c"
    bench.build(
        [FIXTURES / "cc", "nvidia", libgpu, "-DGPU_SHARED", "-shared", "-fPIC"],
        "libgpu.so",
    )
    folders = [FIXTURES / name for name in ["fail", "fail/cuda", "pass", "pass/cuda"]]
    sources = [path for folder in [*folders, HERE / "beyond"] for path in sorted(folder.iterdir())]
    programs = [Program(path) for path in sources if path.suffix in {".c", ".cpp"}]
    programs = [it for it in programs if it.suits_hardware() and bench.wants(it.name)]
    # Every other process changes how much memory is free.
    alone = [it for it in programs if "memory_info" in it.words("needs")]
    judged = list(in_parallel(judge, [it for it in programs if it not in alone]))
    rows = [row for row in [*judged, *map(judge, alone)] if row]
    print_table(["program", "devsan", "Compute Sanitizer"], rows)
    print(
        f"\n{len(rows)} programs with a bug, their twins, and {len(programs) - len(rows)} without"
    )
