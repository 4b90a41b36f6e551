"""Device-specific code: selection of the device, precision and matmul backend, and CUDA graph capture."""

import gc
import platform
import re
import warnings
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any

import torch
from torch import Tensor

from antiexplore.utils.errors import UserError, format_exception_summary
from antiexplore.utils.logging import logger

# Rounding noise biases the minimum over critics downward in every backup, and the bias accumulates over the
# horizon 1 / (1 - γ). This limit is γ = 0.995.
MAX_BFLOAT16_HORIZON = 200
# A oneDNN call has 15 µs more overhead than an MKL call, which a smaller matmul does not recover.
MIN_ONEDNN_FLOPS = 4e6

_GPU_REMEDY = "Install a build of torch that supports the GPU and its driver"


def choose_device(name: str) -> torch.device:
    """Resolve `--device`. `auto` and `cuda` select the first usable GPU, and `auto` falls back to the CPU."""
    if name == "cpu":
        return torch.device(name)
    errors = find_gpu_errors()
    candidates = [gpu for gpu in errors if name in ("auto", "cuda", gpu)]
    if usable := [gpu for gpu in candidates if not errors[gpu]]:
        return torch.device(usable[0])
    if name == "auto":
        if candidates:
            _warn_once(
                f"Using the CPU, because torch cannot use the GPU ({errors[candidates[0]]}). {_GPU_REMEDY}."
            )
        return torch.device("cpu")
    if candidates:
        gpu = candidates[0]
        raise UserError(f"torch cannot use {gpu} ({errors[gpu]}).\n{_GPU_REMEDY}, or pass --device cpu.")
    raise UserError(
        f"This machine has no device {name!r}. Choose from: {', '.join(['auto', 'cpu', *errors])}."
    )


@cache
def _warn_once(message: str) -> None:
    logger.warning(message)


def list_usable_gpus() -> list[str]:
    return [gpu for gpu, error in find_gpu_errors().items() if not error]


def find_gpu_errors() -> dict[str, str | None]:
    """Map each GPU to the reason why torch cannot use it, or to None if it can.

    This creates no CUDA context, so it allocates no GPU memory.
    """
    with warnings.catch_warnings(action="ignore"):  # torch's warnings repeat these reasons
        # Before initialization this count comes from NVML, which also lists GPUs that CUDA cannot start.
        if not (gpu_count := torch.cuda.device_count()):
            return {}
        try:
            torch.cuda.init()
        except (RuntimeError, torch.cuda.DeferredCudaCallError) as error:
            return {f"cuda:{index}": format_exception_summary(error) for index in range(gpu_count)}
        return {
            f"cuda:{index}": _find_architecture_error(index) for index in range(torch.cuda.device_count())
        }


def _find_architecture_error(gpu_index: int) -> str | None:
    """Return a message if this build of torch has no kernels for the GPU's compute capability."""
    major, minor = torch.cuda.get_device_capability(gpu_index)
    targets = re.findall(r"(sm|compute)_(\d+)(\d)([af]?)", " ".join(torch.cuda.get_arch_list()))
    for kind, target_major, target_minor, suffix in targets:
        target = int(target_major), int(target_minor)
        if suffix == "a":  # uses features of exactly this architecture
            is_compatible = target == (major, minor)
        elif kind == "sm" or suffix == "f":  # also runs on later minor versions
            is_compatible = target[0] == major and target[1] <= minor
        else:  # PTX, which the driver compiles for any later GPU
            is_compatible = target <= (major, minor)
        if is_compatible:
            return None
    # A ROCm build lists none of these targets.
    return f"this build of torch has no kernels for compute capability {major}.{minor}" if targets else None


def describe_device(device: torch.device) -> str:
    if device.type == "cuda":
        return torch.cuda.get_device_name(device)
    return f"{platform.machine()} CPU, {torch.get_num_threads()} threads"


def has_bfloat16(device: torch.device) -> bool:
    """Return whether the hardware has bfloat16 matmuls. Emulated bfloat16 is slower than float32."""
    if device.type == "cuda":
        return torch.version.hip is None and torch.cuda.get_device_capability(device) >= (8, 0)
    # ATEN_CPU_CAPABILITY can restrict torch to an older instruction set than the processor supports.
    return torch.cpu._is_avx512_bf16_supported() and torch.backends.cpu.get_cpu_capability() == "AVX512"


def choose_precision(name: str, device: torch.device, horizon: float = 1) -> str:
    """Resolve `--precision`. `auto` is bfloat16 if the device has it and the discount horizon is short."""
    if name != "auto":
        return name
    return "bfloat16" if horizon <= MAX_BFLOAT16_HORIZON and has_bfloat16(device) else "float32"


def use_fastest_matmul_backend(
    function: Callable[..., Any], device: torch.device, mean_flops: float
) -> Callable[..., Any]:
    """Wrap `function` to use oneDNN for float32 matmuls on AMD CPUs with AVX-512, where MKL is twice as slow.

    torch passes float32 matmuls to oneDNN only if rounding to bfloat16 is allowed. oneDNN rounds only on CPUs
    with AMX, which are excluded here, so the results keep full precision. `mean_flops` is the mean size of
    the function's float32 matmuls.
    """
    is_supported = device.type == "cpu" and has_bfloat16(device) and not torch.cpu._is_amx_tile_supported()
    if not is_supported or mean_flops < MIN_ONEDNN_FLOPS:
        return function
    backend = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]

    def call_with_onednn(*arguments: Any) -> Any:
        previous, backend.fp32_precision = backend.fp32_precision, "bf16"
        try:
            return function(*arguments)
        finally:
            backend.fp32_precision = previous

    return call_with_onednn


class CudaGraphRunner:
    """Captures kernels once in a CUDA graph, so that each call replays them with a single launch.

    The constructor executes the functions for warm-up, so the caller must undo their side effects.

    Args:
        branches: Functions that only read shared tensors, and therefore run on parallel streams.
        join: Function that runs after all branches, and receives their concatenated results.
    """

    def __init__(
        self, branches: Sequence[Callable[[], Sequence[Tensor]]], join: Callable[[Sequence[Tensor]], None]
    ) -> None:
        # These references keep the functions' tensors alive. The graph stores only their addresses.
        self._branches, self._join = branches, join
        self._main_stream, self._branch_streams = torch.cuda.Stream(), [torch.cuda.Stream() for _ in branches]
        torch.cuda.synchronize()
        torch.cuda.empty_cache()  # the allocator cannot reuse one stream's cached memory on another stream
        with torch.cuda.stream(self._main_stream):
            for _ in range(2):  # libraries allocate and autotune on first use, which capture does not allow
                self._launch_kernels()
        self._graph = torch.cuda.CUDAGraph()
        gc.disable()  # collecting an older graph would abort the capture
        try:
            with torch.cuda.graph(self._graph, stream=self._main_stream):
                self._launch_kernels()
        finally:
            gc.enable()

    def __call__(self) -> None:
        self._graph.replay()

    def _launch_kernels(self) -> None:
        results: list[Tensor] = []
        for branch, stream in zip(self._branches, self._branch_streams, strict=True):
            stream.wait_stream(self._main_stream)
            with torch.cuda.stream(stream):
                results += branch()
        for stream in self._branch_streams:
            self._main_stream.wait_stream(stream)
        self._join(results)
