"""Runs a kernel of a file of PTX on the GPU, as it is or as the rewriter has checked it."""

import ctypes
import json
import struct
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import torch

REWRITER = Path(__file__).resolve().parents[3] / "target/release/examples/instrument"
RECORD = struct.Struct("<QQQQII8x")
UNBOUNDED = 2**64 - 1
MAX_DYNAMIC_SHARED_SIZE = 8

driver = ctypes.CDLL("libcuda.so.1")
Argument = torch.Tensor | int | bytes


def call(name: str, *arguments: object) -> None:
    if status := getattr(driver, name)(*arguments):
        raise RuntimeError(f"{name} gave error {status}")


def output(name: str, *arguments: object) -> ctypes.c_void_p:
    result = ctypes.c_void_p()
    call(name, ctypes.byref(result), *arguments)
    return result


def bytes_of(argument: Argument) -> bytes:
    if isinstance(argument, torch.Tensor):
        return struct.pack("<Q", argument.data_ptr())
    return struct.pack("<i", argument) if isinstance(argument, int) else argument


@dataclass
class Shape:
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared: int = 0


@dataclass(frozen=True, order=True)
class Violation:
    kind: str
    offset: int
    size: int
    source: str


class Kernel:
    def __init__(self, code: bytes, name: str, shape: Shape) -> None:
        self.name, self.shape = name, shape
        self.module = output("cuModuleLoadData", code)
        self.function = output("cuModuleGetFunction", self.module, name.encode())
        call("cuFuncSetAttribute", self.function, MAX_DYNAMIC_SHARED_SIZE, shape.shared)

    def launcher(self, arguments: Sequence[Argument]) -> Callable[[], None]:
        values = [bytes_of(argument) for argument in arguments]
        pointers = (ctypes.c_char_p * len(values))(*values)
        sizes = [*(*self.shape.grid, 1, 1)[:3], *(*self.shape.block, 1, 1)[:3], self.shape.shared]
        stream = ctypes.c_void_p(torch.cuda.current_stream().cuda_stream)
        return lambda: call("cuLaunchKernel", self.function, *sizes, stream, pointers, None)

    def spare_registers(self) -> int:
        """The most that each thread can have, with as many blocks running at once as now."""
        threads = torch.Size(self.shape.block).numel()
        query = "cuOccupancyMaxActiveBlocksPerMultiprocessor"
        blocks = output(query, self.function, threads, ctypes.c_size_t(self.shape.shared)).value
        warps_in_quarter = -(-(blocks or 1) * -(-threads // 32) // 4)
        return min(255, 512 // warps_in_quarter // 8 * 8)


class Twin(Kernel):
    def __init__(self, file: Path, original: Kernel, registers: int | None) -> None:
        command = [REWRITER, file, original.name, *([str(registers)] if registers else [])]
        self.tables = json.loads(subprocess.check_output(command))
        self.original = original
        size = 2 * len(self.tables["checks"]) * RECORD.size
        self.records = torch.zeros(size + 4, dtype=torch.uint8, device="cpu", pin_memory=True)
        super().__init__(self.tables["code"].encode(), original.name, original.shape)

    def checked_launcher(
        self, arguments: Sequence[Argument], tensors: Sequence[torch.Tensor]
    ) -> Callable[[], None]:
        spans = [
            (own.data_ptr(), own.nbytes()) for own in map(torch.Tensor.untyped_storage, tensors)
        ]

        def buffers(words: list[list[int]]) -> list[tuple[int, int]]:
            values = [struct.unpack_from("<Q", bytes_of(arguments[i]), at)[0] for i, at in words]
            return [
                span for value in values for span in set(spans) if 0 <= value - span[0] < span[1]
            ]

        def word(kind: str, subject: list | str = "", width: int = 1) -> int:
            if kind == "variable":
                return output(
                    "cuModuleGetGlobal_v2", None, self.original.module, subject.encode()
                ).value
            if kind not in ("start", "limit"):
                start = self.records.data_ptr()
                return {"records": start, "flag": start + len(self.records) - 4, "launch": 1}[kind]
            match [buffers(words) for words in subject]:
                case [[(start, size)], []]:
                    return start if kind == "start" else max(size - width + 1, 0)
            return 0 if kind == "start" else UNBOUNDED

        table = [word(*each) for each in self.tables["table"]] or [0]
        return self.launcher([*arguments, struct.pack(f"<{len(table)}Q", *table)])

    def violations(self) -> list[Violation]:
        """Those since it was last asked."""
        torch.cuda.synchronize()
        stored = self.records.numpy().tobytes()
        self.records.zero_()
        found = set()
        for address, _, start, size, _, check in RECORD.iter_unpack(stored[:-4]):
            for site in self.tables["checks"][check - 1] if check and any(stored[-4:]) else []:
                offset = ctypes.c_int64(address + site["offset"] - start).value
                if not 0 <= offset <= size - site["width"]:
                    found.add(Violation(site["kind"], offset, size, " < ".join(site["source"])))
        return sorted(found)
