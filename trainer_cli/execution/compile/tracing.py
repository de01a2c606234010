"""Tracing a function into one guarded graph with torch's compiler."""

import logging
import types
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import torch
import torch._dynamo

TRACING_ERRORS = (torch._dynamo.exc.TorchDynamoException, torch._dynamo.exc.FailOnRecompileLimitHit)


def compile_function(
    function: Callable[..., Any], backend: Callable[..., Any], is_dynamic: bool = False
) -> Callable[..., Any]:
    """Return `function` as one graph, compiled by `backend`. A call raises one of `TRACING_ERRORS` on a graph break."""
    # torch caches and limits compiled code for each code object, so each run gets a separate copy.
    function_copy = types.FunctionType(function.__code__.replace(), function.__globals__)
    return torch.compile(function_copy, fullgraph=True, dynamic=is_dynamic, backend=backend)


@contextmanager
def use_compiler_settings() -> Iterator[None]:
    """Trace through `autograd.grad`, guard on module hooks, and silence the tracer's warnings."""
    logger = logging.getLogger("torch._dynamo")
    with torch._dynamo.config.patch(trace_autograd_ops=True, recompile_limit=64, skip_nnmodule_hook_guards=False):
        previous_level = logger.level
        logger.setLevel(logging.ERROR)
        try:
            yield
        finally:
            logger.setLevel(previous_level)
