"""Compiles a function and its backward passes with Inductor, and predicts whether that pays off on a CPU.

Inductor and torch's tracer take seconds to import, so they are imported only when they are needed.
"""

import warnings
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor, fx
from torch.utils._python_dispatch import TorchDispatchMode

from antiexplore.engine.buffers import DeviceDataset, NoiseCounter
from antiexplore.engine.devices import has_bfloat16, use_fastest_matmul_backend
from antiexplore.engine.graph_passes import BATCHED_MATMULS, CPU_DECOMPOSITIONS, fuse_matmuls, simplify_graph
from antiexplore.engine.objective import Objective, Phase
from antiexplore.engine.optimizer import MasterWeights

COMPILER_IMPORT_SECONDS = 3

_MATMULS = torch.ops.aten.bmm, torch.ops.aten.baddbmm, torch.ops.aten.mm, torch.ops.aten.addmm


def trace_function(function: Callable[..., Any], *arguments: Any) -> tuple[fx.GraphModule, list[Tensor]]:
    """Trace `function` with fake tensors, so that no real tensor is changed.

    The trace includes autograd's operations, even second derivatives, which `torch.compile` rejects. Every
    tensor that the function captures becomes a graph input, so runs with other seeds or hyperparameters reuse
    the compiled code.

    Returns:
        module: The graph. It takes the tensors of `arguments`, followed by the captured tensors.
        captured: The captured tensors.
    """
    from torch.fx.experimental.proxy_tensor import make_fx

    tracer = make_fx(lambda *inputs: function(*inputs), tracing_mode="fake", _allow_non_fake_inputs=True)
    traced = tracer(*arguments)
    graph, node_map = fx.Graph(), {}
    captured: dict[Tensor, fx.Node] = {}
    for node in traced.graph.find_nodes(op="placeholder"):
        node_map[node] = graph.node_copy(node)
    for node in traced.graph.nodes:
        if node.op == "get_attr":
            tensor = getattr(traced, node.target)
            if tensor not in captured:
                captured[tensor] = graph.placeholder(f"captured_{len(captured)}")
                captured[tensor].meta["val"] = tensor
            node_map[node] = captured[tensor]
    graph.output(graph.graph_copy(traced.graph, node_map))
    simplify_graph(graph)
    return fx.GraphModule(torch.nn.Module(), graph), [tensor.detach() for tensor in captured]


def count_matmul_flops(graph: fx.Graph) -> list[tuple[torch.dtype, int]]:
    """Return the data type and the number of floating-point operations of each batched matmul."""
    matmuls = [
        (node.meta["val"], node.args[-1].meta["val"])
        for node in graph.nodes
        if node.target in BATCHED_MATMULS
    ]
    return [(result.dtype, 2 * result.numel() * right.shape[1]) for result, right in matmuls]


def compile_function(
    function: Callable[..., Any], *examples: Any, autotune: bool = False
) -> Callable[..., Any]:
    """Compile `function` for fixed shapes.

    Args:
        function: A function whose arguments are sequences of tensors.
        *examples: Example arguments.
        autotune: Select GPU kernel configurations by benchmarking instead of by deterministic heuristics.

    Returns:
        A function with the same arguments, results and in-place effects on tensors.
    """
    from torch._inductor import standalone_compile
    from torch.fx.experimental.proxy_tensor import make_fx

    module, captured = trace_function(function, *examples)
    device = captured[0].device
    inputs = [*(tensor.detach() for sequence in examples for tensor in sequence), *captured]
    flops = [count for dtype, count in count_matmul_flops(module.graph) if dtype == torch.float32]
    if device.type == "cuda" and has_bfloat16(device):
        from antiexplore.engine.triton_matmul import fused_matmul  # needs Triton

        fuse_matmuls(module.graph, fused_matmul)
        module.recompile()
    elif device.type == "cpu":
        module = make_fx(module, CPU_DECOMPOSITIONS, tracing_mode="fake")(*inputs)
    options = {
        "combo_kernels": device.type == "cuda",  # updates the optimizer's many small tensors in one launch
        "cpp_wrapper": device.type == "cpu",  # compiles one C++ file instead of one for each kernel
        "cpp.vec_isa_ok": True,  # skips a trial compilation, of several seconds, for each instruction set
        "size_asserts": False,  # the input shapes never change
        "deterministic": not autotune,
        "triton.autotune_pointwise": autotune,
        "triton.autotune_at_compile_time": False,  # would copy every tensor and run kernels on random data
    }
    # Inductor's cache key omits the vector width, and code generated for AVX-512 gives wrong results on AVX2.
    cache_key_patch = torch.compiler.config.patch(cache_key_tag=torch.backends.cpu.get_cpu_capability())  # type: ignore[attr-defined]
    with torch.no_grad(), cache_key_patch, warnings.catch_warnings(action="ignore", category=UserWarning):
        compiled = standalone_compile(
            module, inputs, dynamic_shapes="from_example_inputs", options={"config_patches": options}
        )

    def call_compiled(*arguments: Any) -> Any:
        return compiled(*(tensor for sequence in arguments for tensor in sequence), *captured)

    return use_fastest_matmul_backend(call_compiled, device, sum(flops) / max(1, len(flops)))


@dataclass
class _ObjectiveCost:
    """The operator counts of one objective's forward and backward pass, and the times that they predict."""

    objective: Objective
    call_count: int = 0
    matmul_flops: int = 0
    element_count: int = 0  # elements that operators other than matmuls write

    @property
    def compiled_seconds(self) -> float:
        """The time of one compiled update, including its optimizer step."""
        step_seconds = sum(12e-6 + 1e-9 * parameter.numel() for parameter in self.objective.parameters)
        return (
            0.7e-6 * self.call_count + self.matmul_flops / 80e9 + 0.25e-9 * self.element_count + step_seconds
        )

    @property
    def eager_overhead_seconds(self) -> float:
        """The additional time of one eager update."""
        return 11e-6 * self.call_count + 0.5e-9 * self.element_count

    @property
    def compilation_seconds(self) -> float:
        return 1.5 + 0.04 * self.call_count


class CpuCostModel:
    """Estimates a phase's eager and compiled time on a CPU, to decide on compiling and for a sweep's dry run.

    The model counts the operators of one trial update instead of timing them. A resumed run therefore makes
    the same decision as an uninterrupted one, and rounds identically. The coefficients are fitted to one core
    of an AMD EPYC with AVX2, in float32. Only their ratios affect the decision.
    """

    def __init__(self, phase: Phase, weights: MasterWeights, data: DeviceDataset, batch_size: int) -> None:
        self._costs = list(map(_ObjectiveCost, phase.objectives))
        with weights.restore_on_exit():
            for cost in self._costs:
                noise = NoiseCounter(data.matrix, weights.run_count)
                batch = data.make_trial_batch(batch_size, noise, range(weights.run_count))
                with _OperatorCounter(cost):
                    cost.objective.compute_gradients(cost.objective.compute_losses(batch))

    @property
    def compilation_seconds(self) -> float:
        """The time to compile the phase with an empty cache."""
        return COMPILER_IMPORT_SECONDS + sum(cost.compilation_seconds for cost in self._costs)

    def estimate_update_seconds(self, first: int, stop: int, compile_from: int | None = None) -> float:
        """Estimate the time of the updates in `range(first, stop)`, excluding compilation."""
        eager_stop = stop if compile_from is None else min(max(first, compile_from), stop)
        seconds = 0.0
        for cost in self._costs:
            skipped, eager, total = map(cost.objective.count_due_updates, (first, eager_stop, stop))
            seconds += (total - skipped) * cost.compiled_seconds + (
                eager - skipped
            ) * cost.eager_overhead_seconds
        return seconds

    def is_compilation_profitable(self, compile_from: int, update_count: int) -> bool:
        """Return whether compiling at the update `compile_from` shortens a run of `update_count` updates."""
        compiled = self.estimate_update_seconds(0, update_count, compile_from) + self.compilation_seconds
        return compiled < self.estimate_update_seconds(0, update_count)


class _OperatorCounter(TorchDispatchMode):
    def __init__(self, cost: _ObjectiveCost) -> None:
        super().__init__()
        self._cost = cost

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # True would make torch import Dynamo, which takes a second

    def __torch_dispatch__(self, operator: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = operator(*args, **kwargs or {})
        self._cost.call_count += 1
        if operator.overloadpacket in _MATMULS:
            self._cost.matmul_flops += 2 * result.numel() * args[-1].shape[-2]
        elif not operator.is_view:
            outputs = result if isinstance(result, tuple | list) else [result]
            self._cost.element_count += sum(
                output.numel() for output in outputs if isinstance(output, Tensor)
            )
        return result
