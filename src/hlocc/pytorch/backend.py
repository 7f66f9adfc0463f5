"""The entry point of `torch.compile(model, backend="hlocc")`."""

import contextlib
import functools
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import graph_compile
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler

from hlocc import toolchain
from hlocc.collector import collector_paused
from hlocc.errors import Error
from hlocc.pytorch.caching import caching_graphs
from hlocc.pytorch.decompositions import decomposing_before_autograd, decompositions
from hlocc.pytorch.execution import CompiledGraph
from hlocc.pytorch.graph import from_fx
from hlocc.pytorch.launch import target_for
from hlocc.pytorch.partition import partition
from hlocc.pytorch.settings import Settings, current_settings
from hlocc.runtime import devices, libraries
from hlocc.runtime.device import native_library


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs, with its backward pass."""
    settings = current_settings(mode, options)
    gpus = {x.device for x in example_inputs if isinstance(x, torch.Tensor) and x.is_cuda}
    for device in gpus or [torch.device("cpu")]:
        _get_ready(device, module.graph, settings)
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
    with (
        collector_paused(),
        decomposing_before_autograd(),
        caching_graphs(settings, gpus),
        # hlocc overwrites no saved tensor, so a graph may be kept for another backward pass.
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
    ):
        return compiler(module, example_inputs)


def _get_ready(device: torch.device, graph: fx.Graph, settings: Settings) -> None:
    """Loads the compilers, the runtime and the libraries that the graph may call, while AOTAutograd traces."""
    target = target_for(device)
    toolchain.start_workers(target, matrix_kernels=True)
    convolves = any("conv" in getattr(node.target, "__name__", "") for node in graph.nodes)
    wanted = ["blas_lt", *["convolution"] * convolves] if settings.options(target).libraries else []

    def load() -> None:
        with contextlib.suppress(Error):  # the compile tries again, and deals with it
            native_library()
            if device.type != "cpu":
                gpu = devices.device_for(target, f"gpu:{device.index}")
                gpu.activate()
                for name in wanted:
                    libraries.load(name, gpu)

    threading.Thread(target=load, name="hlocc runtime").start()


def _compile(name: str, settings: Settings, module: fx.GraphModule, _inputs: Sequence[Any]) -> CompiledGraph:
    compiled = CompiledGraph(from_fx(module, name), settings)
    compiled.start_compiling()
    return compiled
