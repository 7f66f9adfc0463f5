"""The entry point of `torch.compile(model, backend="hlocc")`."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch import config as aot_config
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler

from hlocc import toolchain
from hlocc.collector import collector_paused
from hlocc.pytorch.decompositions import decomposing_before_autograd, decompositions
from hlocc.pytorch.execution import CompiledGraph
from hlocc.pytorch.graph import from_fx
from hlocc.pytorch.launch import target_for
from hlocc.pytorch.partition import partition
from hlocc.pytorch.settings import Settings, current_settings
from hlocc.targets import parse_target


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs, with its backward pass."""
    settings = current_settings(mode, options)
    for device in {x.device for x in example_inputs if isinstance(x, torch.Tensor) and x.is_cuda}:
        toolchain.start_workers(target_for(device), matrix_kernels=True)  # they load while AOTAutograd traces
    forward, backward, inference = (
        SerializableAOTDispatchCompiler(CompiledGraph, functools.partial(_compile, name, settings))
        for name in ("forward", "backward", "inference")
    )
    compiler = aot_autograd(
        fw_compiler=forward,
        bw_compiler=backward,
        inference_compiler=inference,
        decompositions=decompositions(),
        partition_fn=partition,
        keep_inference_input_mutations=True,
    )
    # The cache's key knows nothing of back ends, and a bundled entry is written only once both graphs exist.
    tag = (
        f"{torch.compiler.config.cache_key_tag} hlocc {toolchain.fingerprint(parse_target('cpu'))} {settings}"
    )
    with (
        collector_paused(),
        decomposing_before_autograd(),
        torch.compiler.config.patch(cache_key_tag=tag),
        aot_config.patch(
            bundled_autograd_cache=True, force_non_lazy_backward_lowering=True, donated_buffer=False
        ),
    ):
        return compiler(module, example_inputs)


def _compile(name: str, settings: Settings, module: fx.GraphModule, _inputs: Sequence[Any]) -> CompiledGraph:
    compiled = CompiledGraph(from_fx(module, name), settings)
    compiled.start_compiling()
    return compiled
