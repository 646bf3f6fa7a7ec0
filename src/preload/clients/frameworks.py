"""What `pools=off`, `track_arrays` and `kernel_checks` do to frameworks, each as it is imported.

This runs in the middle of an import, so at its top level it imports only what is built in.
"""

import atexit
import sys

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable, Sequence
    from importlib.machinery import ModuleSpec
    from typing import Any

    # It is given a module, and the function that would have run it.
    _Runner = Callable[[Any, Callable[[Any], None]], None]

OUT_OF_MEMORY = 2


def _tell_devsan(cupy_pool: str) -> None:
    import os

    os.putenv("DEVSAN_CUPY_POOL", cupy_pool)


def _replace_cupys_pool(cuda: "Any") -> None:
    """The import of `cupy` ends by setting its pool as the allocator. That one call is changed."""
    import functools
    import gc
    import os

    set_allocator = cuda.set_allocator

    def allocate(pool: "Any", size: int) -> object:
        if pool.get_limit():  # Only the pool enforces that.
            set_allocator(pool.malloc)
            return pool.malloc(size)
        for _ in range(2):
            try:
                return cuda.malloc_async(size)
            except cuda.runtime.CUDARuntimeError as error:
                if error.status != OUT_OF_MEMORY:
                    raise
            except RuntimeError:  # This GPU has no stream-ordered memory.
                return cuda.MemoryPointer(cuda.Memory(size), 0)
            # As the pool does, for arrays that only a cycle keeps alive.
            gc.collect()
        raise cuda.memory.OutOfMemoryError(size, 0)

    def set_first_allocator(pooled: "Any") -> None:
        cuda.set_allocator = set_allocator
        # The limit is the pool's to enforce.
        is_wanted = "CUPY_GPU_MEMORY_LIMIT" in os.environ
        unpooled = None if cuda.runtime.is_hip else functools.partial(allocate, pooled.__self__)
        set_allocator(pooled if is_wanted else unpooled)
        look()

    def look() -> None:
        owner = getattr(cuda.get_allocator(), "__self__", None)
        _tell_devsan("on" if isinstance(owner, cuda.MemoryPool) else "off")

    cuda.set_allocator = set_first_allocator
    atexit.register(look)


def _is_stream_ordered() -> bool:
    torch = sys.modules["torch"]
    has_cuda = hasattr(torch._C, "_cuda_getAllocatorBackend")
    return has_cuda and bool(torch.cuda.get_allocator_backend() != "native")


def _plant_no_trees(config: "Any") -> None:
    """Trees of graphs restore snapshots of the cache, which the stream-ordered backend lacks."""
    if _is_stream_ordered():
        config.triton.cudagraph_trees = False


def _record_no_graphs(function: str) -> "Callable[[Any], None]":
    """With no trees, a model's first call would run twice, and so change its state twice."""

    def change(module: "Any") -> None:
        if _is_stream_ordered():
            getattr(module, function)  # A version that lacks it gets a warning.
            setattr(module, function, lambda model, *_, **__: model)

    return change


def _explain_sharing(storage: "Any") -> None:
    share = storage.UntypedStorage._share_cuda_

    def share_or_explain(*arguments: object, **keywords: object) -> object:
        try:
            return share(*arguments, **keywords)
        except RuntimeError as error:
            if not _is_stream_ordered():
                raise
            raise RuntimeError(
                "devsan: under pools=off, a CUDA tensor cannot be shared with another process. "
                "Send it as a CPU tensor, or keep PyTorch's cache with pools=auto."
            ) from error

    storage.UntypedStorage._share_cuda_ = share_or_explain


def _watch_cupys_pools(hooks: "Any", run: "Callable[[Any], None]") -> None:
    """CuPy keeps its memory hooks in a thread-local. This one gives every thread devsan's hook."""
    import ctypes
    import threading

    word, devsan = ctypes.c_uint64, ctypes.PyDLL(None)
    if not hasattr(devsan, "devsan_cupy_allocated_"):
        return run(hooks)
    allocated = ctypes.PYFUNCTYPE(None, word, word, word, word)(("devsan_cupy_allocated_", devsan))
    freeing = ctypes.PYFUNCTYPE(None, word)(("devsan_cupy_freeing_", devsan))

    class Hook:
        # CuPy calls all six, and this is the cheapest thing that takes any keywords.
        alloc_preprocess = alloc_postprocess = malloc_preprocess = free_postprocess = dict

        def malloc_postprocess(self, *, size: int, mem_size: int, mem_ptr: int, **_: int) -> None:
            allocated(mem_ptr, size, mem_size, self.current_stream().ptr)

        def free_preprocess(self, *, mem_ptr: int, **_: int) -> None:
            freeing(mem_ptr)

        def current_stream(self) -> "Any":
            # CuPy's streams are imported after its hooks.
            vars(self)["current_stream"] = sys.modules["cupy.cuda.stream"].get_current_stream
            return self.current_stream()

    class WithHook(threading.local):
        def __init__(self) -> None:
            # The first thread comes here while the module is still running, and is served below.
            if is_ready:
                hooks.get_memory_hooks()["devsan"] = Hook()

    def local() -> object:
        vars(threading)["local"] = usual
        made.append(WithHook())
        return made[0]

    made: list[WithHook] = []
    usual, is_ready = threading.local, False
    vars(threading)["local"] = local
    try:
        run(hooks)
    finally:
        vars(threading)["local"] = usual
    # Were only some threads watched, an array of the others would look like freed memory.
    is_ready = bool(made)
    for this_thread in made:
        WithHook.__init__(this_thread)


def _compile_with_lines(compiler: "Any") -> None:
    """A cubin has its PTX only with line information. As an option, that is in the cache's key."""
    compile_or_load = compiler._compile_with_cache_cuda

    def with_lines(source: str, options: "tuple[str, ...]", *rest: object, **more: object) -> "Any":
        if not {"-lineinfo", "--generate-line-info", "-G", "--device-debug"} & set(options):
            options = (*options, "-lineinfo")
        return compile_or_load(source, options, *rest, **more)

    compiler._compile_with_cache_cuda = with_lines


def _make_with_lines(name: str) -> "Callable[[Any], None]":
    """The same for a class of Numba's. A kernel that is built for a debugger has them already."""

    def change(module: "Any") -> None:
        import functools
        import inspect

        made = getattr(module, name)
        initialize = made.__init__

        @functools.wraps(initialize)
        def with_lines(*arguments: object, **keywords: object) -> None:
            initialize(*arguments, **{**keywords, "lineinfo": not keywords.get("debug")})

        if "lineinfo" in inspect.signature(initialize).parameters:
            made.__init__ = with_lines

    return change


def _after(change: "Callable[[Any], None]") -> "_Runner":
    def run_and_change(module: "Any", run: "Callable[[Any], None]") -> None:
        run(module)
        try:
            change(module)
        except AttributeError as error:
            name = module.__name__
            print(f"devsan: this {name} is left as it is: {error}", file=sys.stderr)

    return run_and_change


_WITHOUT_POOLS = {
    "cupy.cuda": _after(_replace_cupys_pool),
    "torch._inductor.compile_fx": _after(_record_no_graphs("cudagraphify")),
    "torch._inductor.config": _after(_plant_no_trees),
    "torch._inductor.cudagraph_trees": _after(_record_no_graphs("cudagraphify_impl")),
    "torch.storage": _after(_explain_sharing),
}
_WITH_LINES = {
    "cupy.cuda.compiler": _after(_compile_with_lines),
    "numba.cuda.cudadrv.driver": _after(_make_with_lines("_Linker")),
    "numba.cuda.dispatcher": _after(_make_with_lines("_Kernel")),
}
_RUNNERS: "dict[str, _Runner]" = {}


class _Finder:
    """Finds those modules as the other finders would, and has each run by its runner."""

    def find_spec(
        self, name: str, path: "Sequence[str] | None", target: "Any" = None
    ) -> "ModuleSpec | None":
        if name not in _RUNNERS:
            return None
        others = (finder for finder in sys.meta_path if finder is not self)
        specs = (finder.find_spec(name, path, target) for finder in others)
        spec = next(filter(None, specs), None)
        if spec and spec.loader:
            loader: Any = spec.loader
            run: Callable[[Any], None] = loader.exec_module

            def run_once(module: "Any") -> None:
                runner = _RUNNERS.pop(module.__name__, None)
                return runner(module, run) if runner else run(module)

            loader.exec_module = run_once
        return spec


def start(pools_are_off: bool, tracks_arrays: bool, checks_kernels: bool) -> None:
    if checks_kernels:
        _RUNNERS.update(_WITH_LINES)
    if pools_are_off:
        _RUNNERS.update(_WITHOUT_POOLS)
    if tracks_arrays:
        _RUNNERS["cupy.cuda.memory_hook"] = _watch_cupys_pools
    sys.meta_path.insert(0, _Finder())
