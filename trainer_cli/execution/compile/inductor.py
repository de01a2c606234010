"""Inductor's options, and the graph passes that replace matrix multiplications on a CPU."""

from collections.abc import Callable
from typing import Any

import torch
import torch._inductor
from torch import Tensor
from torch._inductor.custom_graph_pass import CustomGraphPass, get_hash_for_files

from trainer_cli.engine.plan import Plan
from trainer_cli.execution.cpu import onednn_linear

_MAX_THIN_SIZE = 4  # A matrix is thin if it has at most this many rows or columns.
_MATMUL_OPERATORS = [torch.ops.aten.mm.default, torch.ops.aten.addmm.default]

# Inductor accepts oneDNN's kernel only with constant weights, so it is wrapped as a custom operator.
_library = torch.library.Library("trainer", "FRAGMENT")
_library.define("linear(Tensor inputs, Tensor weight, Tensor? bias) -> Tensor", tags=torch.Tag.needs_exact_strides)
_library.impl("linear", onednn_linear.compute_linear, "CPU")
_library.impl("linear", lambda inputs, weight, bias: inputs.new_empty(len(inputs), len(weight)), "Meta")


def compile_graph(
    graph: torch.fx.GraphModule, example_inputs: list[Any], plan: Plan, is_full_step: bool = True
) -> Callable[..., Any]:
    """Compile `graph` so that it draws the same random numbers as eager mode."""
    options: dict[str, Any] = {"fallback_random": True, "size_asserts": False}
    if plan.determinism == "strict":
        options["deterministic"] = True  # Otherwise benchmarks select among kernels that round differently.
    if is_full_step and plan.device == "cpu":
        options["cpp_wrapper"] = True
        if plan.is_tiny:
            options["post_grad_custom_pre_pass"] = _ReplaceMatmuls(_is_thin_matmul, _compute_matmul_as_sum)
        elif "onednn_linear" in plan.speedups:
            options["post_grad_custom_pre_pass"] = _ReplaceMatmuls(_is_large_matmul, _compute_matmul_on_onednn)
    return torch._inductor.compile(graph, example_inputs, options)


class _ReplaceMatmuls(CustomGraphPass):
    def __init__(self, predicate: Callable[[Any], bool], replacement: Callable[..., Tensor]) -> None:
        self.predicate = predicate
        self.replacement = replacement

    def __call__(self, graph: torch.fx.Graph) -> None:
        from torch._inductor.pattern_matcher import CallFunctionVarArgs, PatternMatcherPass, register_graph_pattern

        patterns = PatternMatcherPass()

        @register_graph_pattern(CallFunctionVarArgs(_MATMUL_OPERATORS), self.predicate, pass_dict=patterns)
        def replace_match(match: Any, *arguments: Any) -> None:
            match.replace_by_example(self.replacement, arguments)

        patterns.apply(graph)

    def uuid(self) -> bytes:
        """Return this pass's part of the compiler's cache key."""
        return get_hash_for_files((__file__,), self.replacement.__name__)


def _is_thin_matmul(match: Any) -> bool:
    sizes = [size for matrix in match.args[-2:] for size in matrix.meta["val"].shape]
    return not match.kwargs and min(sizes) <= _MAX_THIN_SIZE


def _compute_matmul_as_sum(*arguments: Tensor) -> Tensor:
    """Return `left @ right`, plus any bias, as a broadcast product and a sum.

    The sum fuses with adjacent operations, and for thin matrices a BLAS call costs more than the arithmetic.
    """
    *bias, left, right = arguments
    result = (left[:, :, None] * right).sum(1)
    return result + bias[0] if bias else result


def _is_large_matmul(match: Any) -> bool:
    *biases, left, right = (argument.meta["val"] for argument in match.args)
    if match.kwargs or left.dtype != torch.float32:
        return False
    are_dense = all(matrix.is_contiguous() or matrix.T.is_contiguous() for matrix in (left, right))
    has_vector_bias = all(bias.shape == right.shape[1:] and bias.is_contiguous() for bias in biases)
    return are_dense and has_vector_bias and left.numel() * right.shape[1] >= onednn_linear.MIN_MULTIPLY_COUNT


def _compute_matmul_on_onednn(*arguments: Tensor) -> Tensor:
    *bias, left, right = arguments
    return torch.ops.trainer.linear.default(left, right.T, bias[0] if bias else None)
