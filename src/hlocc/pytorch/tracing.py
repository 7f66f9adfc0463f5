"""Has AOTAutograd trace a graph's forward and backward passes, and compiles each."""

import contextlib
import functools
import threading
from collections.abc import Callable, Sequence
from typing import Any
from unittest import mock

import torch
from torch import fx
from torch._dynamo.backends.common import aot_autograd
from torch._functorch._aot_autograd import graph_compile
from torch._functorch.aot_autograd import SerializableAOTDispatchCompiler

from hlocc import toolchain
from hlocc.errors import Error
from hlocc.pytorch.caching import caching_graphs
from hlocc.pytorch.decompositions import decomposing_before_autograd, decompositions
from hlocc.pytorch.execution import CompiledGraph
from hlocc.pytorch.graph import from_fx
from hlocc.pytorch.launch import target_for
from hlocc.pytorch.partition import partition
from hlocc.pytorch.settings import Settings
from hlocc.runtime import devices, libraries
from hlocc.runtime.device import native_library


def trace_and_compile(
    module: fx.GraphModule, example_inputs: Sequence[Any], settings: Settings
) -> Callable[..., Any]:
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
        decomposing_before_autograd(),
        caching_graphs(settings, gpus),
        # hlocc copies a saved tensor that is still held before it overwrites it, so `retain_graph` works.
        mock.patch.object(graph_compile, "collect_bw_donated_buffer_idxs", lambda *_: []),
    ):
        return compiler(module, example_inputs)


def _get_ready(device: torch.device, graph: fx.Graph, settings: Settings) -> None:
    """Loads the compilers while AOTAutograd traces, and for a GPU the runtime and the libraries that may be called."""
    target = target_for(device)
    toolchain.start_workers(target, matrix_kernels=True)
    convolves = any("conv" in getattr(node.target, "__name__", "") for node in graph.nodes)
    wanted = ["blas_lt", *["convolution"] * convolves] if settings.options(target).libraries else []

    def load() -> None:
        with contextlib.suppress(Error):  # the compile tries again, and deals with it
            native_library()
            gpu = devices.device_for(target, f"gpu:{device.index}")
            gpu.activate()
            for name in wanted:
                libraries.load(name, gpu)

    if device.type != "cpu":
        threading.Thread(target=load, name="hlocc runtime").start()


def _compile(name: str, settings: Settings, module: fx.GraphModule, _inputs: Sequence[Any]) -> CompiledGraph:
    compiled = CompiledGraph(from_fx(module, name), settings)
    compiled.start_compiling()
    return compiled
