"""Runs the kernels of fixtures/kernels as the rewriter has checked them: `kinds`, `loops` or `speed`."""

import itertools
import operator
import random
import struct
import subprocess
import sys
import tempfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path
from statistics import geometric_mean, median

import torch
from twin import Argument, Kernel, Shape, Twin

KERNELS = Path(__file__).resolve().parents[3] / "fixtures/kernels"
READS_BELOW = {"before_start", "downward_loop"}
WRITES = {
    "store": "Write",
    "chosen_pointer": "Write",
    "swapped_pointers": "Write",
    "atomic": "Atomic",
}
LOOP = """.version 8.0
.target sm_75
.address_size 64
.entry loop(.param .u64 array, .param .s32 start, .param .s32 bound) {{
    .reg .pred %p; .reg .b32 %i, %bound, %value; .reg .b64 %array, %at;
    ld.param.u64 %array, [array]; ld.param.s32 %i, [start]; ld.param.s32 %bound, [bound];
again:
    mad.wide.s32 %at, %i, 4, %array; ld.global.u32 %value, [%at];
    add.s32 %i, %i, {step}; setp.{test}; @{bang}%p bra again;
    ret;
}}"""
Launch = tuple[Path, Kernel, Sequence[Argument]]


def nvcc(source: str, folder: Path, flag: str = "-lineinfo") -> Path:
    file = folder / f"{source}{flag}.ptx"
    subprocess.run(["nvcc", "-arch=native", "-ptx", flag, KERNELS / source, "-o", file], check=True)
    return file


def kinds(folder: Path) -> bool:
    file, is_right = nvcc("kinds.cu", folder), True
    lines = (KERNELS / "kinds.cu").read_text().splitlines()
    for name in [line[7:].split("(")[0] for line in lines if line.startswith("KERNEL ")]:
        original = Kernel(
            file.read_bytes(), name, Shape((1,), (32,), 64 * (name == "dynamic_shared"))
        )
        twin, results, found = Twin(file, original, 32), [], []
        for index in [15, 15, 16]:
            # Each has a neighbour, so that a bad access does not fault.
            _, a, _, b, _ = tensors = [torch.arange(16, dtype=torch.int32) for _ in range(5)]
            launch = (
                twin.checked_launcher([a, b, index], tensors)
                if results
                else original.launcher([a, b, index])
            )
            launch()
            found.append(twin.violations())
            results.append([a.tolist(), b.tolist()])
        expected = [(WRITES.get(name, "Read"), -4 if name in READS_BELOW else 64, 64)]
        is_found = [(each.kind, each.offset, each.size) for each in found[2]] == expected
        is_clean = not found[1] and results[0] == results[1]
        is_right &= is_found and is_clean and "kinds.cu:" in found[2][0].source
        print(
            name,
            "clean" if is_clean else "NOT CLEAN",
            *found[2] if is_found else ["MISSED", found[2]],
        )
    return is_right


def loops(folder: Path) -> bool:
    """A check that has left its loop must fail just if an access in the loop is bad."""
    (_, array, _), file, wrong, runs = (
        [torch.zeros(16) for _ in range(3)],
        folder / "loop.ptx",
        [],
        0,
    )
    random.seed(1)
    comparisons = ["ne", "lt", "le", "gt", "ge"]
    for comparison, step, sign, is_mirrored, bang in itertools.product(
        comparisons, [1, 3, -2], "su", [0, 1], ["", "!"]
    ):
        operands = "%bound, %i" if is_mirrored else "%i, %bound"
        file.write_text(
            LOOP.format(step=step, test=f"{comparison}.{sign}32 %p, {operands}", bang=bang)
        )
        twin = Twin(file, Kernel(file.read_bytes(), "loop", Shape((1,), (1,))), None)
        for start, bound in ((random.randint(-2, 17), random.randint(-6, 21)) for _ in range(60)):
            indices = [start]
            while len(indices) < 30:
                pair = [
                    value % 2**32 if sign == "u" else value for value in (indices[-1] + step, bound)
                ]
                if getattr(operator, comparison)(*pair[:: -1 if is_mirrored else 1]) == bool(bang):
                    break
                indices.append(indices[-1] + step)
            else:
                continue
            twin.checked_launcher([array, start, bound], [array])()
            found, bad = (
                {each.offset for each in twin.violations()},
                {4 * i for i in indices if not 0 <= i < 16},
            )
            runs += 1
            if bool(found) != bool(bad) or found - bad:
                wrong.append((comparison, step, sign, is_mirrored, bang, start, bound, found))
    print(runs, "loops, and wrong:", wrong[:5])
    return not wrong


def from_nvcc(folder: Path) -> Iterator[Launch]:
    file, n, side = nvcc("common.cu", folder), 1 << 25, 2048
    x, y, z = (torch.randn(n) for _ in range(3))
    indices = torch.randint(1 << 20, (n,), dtype=torch.int32)
    starts = torch.arange((1 << 20) + 1, dtype=torch.int32) * 32
    matrix = struct.pack("<QQQQ", 1 << 20, starts.data_ptr(), indices.data_ptr(), x.data_ptr())
    line, square = Shape((n // 256,), (256,)), Shape((side // 32,) * 2, (32, 32))
    for name, shape, arguments in [
        ("saxpy", line, [x, y, n]),
        ("strided_copy", Shape((4096,), (256,)), [x, y, n // 4]),
        ("stencil", Shape((128, 512), (32, 8)), [x, y, 4096]),
        ("naive_product", Shape((side // 16,) * 2, (16, 16)), [x, z, y, side]),
        ("tiled_product", square, [x, z, y, side]),
        ("transpose", Shape((128, 128), (32, 8)), [x, y, 4096]),
        ("block_sums", Shape(line.grid, line.block, 1024), [x, y, n]),
        ("histogram", Shape((2048,), (256,)), [indices, torch.zeros(256, dtype=torch.int32), n]),
        ("sparse_product", Shape((4096,), (256,)), [matrix, z, y, starts, indices, x]),
        ("attraction", Shape((256,), (256,)), [x, y, 1 << 14]),
        ("convolve", line, [x, y, n]),
        ("waves", line, [x, y, n]),
    ]:
        yield file, Kernel(file.read_bytes(), name, shape), arguments


def from_triton(folder: Path) -> Iterator[Launch]:
    sys.path.append(str(KERNELS))
    import tiles

    n, scratch = 1 << 25, bytes(8)
    x, y, z = (torch.randn(n) for _ in range(3))
    a, b, c, d = (torch.randn(4096 * 4096, dtype=torch.half) for _ in range(4))
    for function, grid, arguments in [
        (tiles.add, (n // 1024,), [x, z, y, n]),
        (tiles.softmax, (8192,), [x, y, 4096]),
        (tiles.gather, (1 << 16,), [x, torch.randperm(1 << 16, dtype=torch.int32), y]),
        (tiles.product, (32, 32), [a, b, c, 4096]),
        (tiles.attention, (64, 16), [a, b, d, c, 4096]),
    ]:
        compiled, file = tiles.compiled(function), folder / f"{function.__name__}.ptx"
        file.write_text(compiled.asm["ptx"])
        shape = Shape(grid, (32 * compiled.metadata.num_warps,), compiled.metadata.shared)
        yield (
            file,
            Kernel(compiled.asm["cubin"], compiled.name, shape),
            [*arguments, scratch, scratch],
        )


def milliseconds(launch: Callable[[], None]) -> float:
    start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
    launch()
    start.record()
    for _ in range(5):
        launch()
    end.record()
    end.synchronize()
    return start.elapsed_time(end)


def speed(folder: Path) -> bool:
    ratios, is_right = [], True
    for file, original, arguments in [*from_nvcc(folder), *from_triton(folder)]:
        tensors = [argument for argument in arguments if isinstance(argument, torch.Tensor)]
        # A structure's tensors stand after the kernel's own arguments.
        own = arguments[:3] if original.name == "sparse_product" else arguments
        twins = [Twin(file, original, most) for most in [original.spare_registers(), None]]
        launches = [
            original.launcher(own),
            *(twin.checked_launcher(own, tensors) for twin in twins),
        ]
        before, results = [tensor.clone() for tensor in tensors], []
        for launch in launches:
            torch._foreach_copy_(tensors, before)
            launch()
            results.append(torch.cat([tensor.view(torch.uint8) for tensor in tensors]))
        is_clean = all(torch.equal(results[0], result) for result in results)
        is_clean &= not any(twin.violations() for twin in twins)
        rounds = [[milliseconds(launch) for launch in launches] for _ in range(5)]
        ratios.append([median(times[which] / times[0] for times in rounds) for which in (1, 2)])
        is_right &= is_clean
        print(
            original.name,
            *(f"{ratio:.2f}×" for ratio in ratios[-1]),
            "" if is_clean else "NOT CLEAN",
        )
    print(
        "geometric mean",
        *(f"{geometric_mean(column):.2f}×" for column in zip(*ratios, strict=True)),
    )
    return is_right


if __name__ == "__main__":
    torch.set_default_device("cuda")
    torch.zeros(1)
    with tempfile.TemporaryDirectory() as scratch:
        sys.exit(not {"kinds": kinds, "loops": loops, "speed": speed}[sys.argv[1]](Path(scratch)))
