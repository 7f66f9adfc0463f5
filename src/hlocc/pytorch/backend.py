"""The entry point of `torch.compile(model, backend="hlocc")`.

Most of a small model's first compile is loading. So this imports little, and puts the workers to work first.
"""

import contextlib
import functools
import importlib
import threading
from collections.abc import Callable, Mapping, Sequence
from typing import Any

from torch import Tensor, fx

from hlocc.collector import collector_paused, making_lasting_objects
from hlocc.errors import Error


def compile_graph(
    module: fx.GraphModule,
    example_inputs: Sequence[Any],
    *,
    mode: str | None = None,
    options: Mapping[str, Any] | None = None,
) -> Callable[..., Any]:
    """Compiles one of Dynamo's graphs, with its backward pass."""
    _load(is_for_gpu=any(isinstance(x, Tensor) and x.is_cuda for x in example_inputs))
    from hlocc.pytorch.settings import current_settings
    from hlocc.pytorch.tracing import trace_and_compile

    with collector_paused():
        return trace_and_compile(module, example_inputs, current_settings(mode, options))


@functools.cache
@making_lasting_objects()
def _load(*, is_for_gpu: bool) -> None:
    if not is_for_gpu:  # workers load what their first target needs, so a GPU must be the first to ask
        _start_building_runtime()
    importlib.import_module("hlocc.pytorch.tracing")
    importlib.import_module("hlocc.kernels").all_families()


def _start_building_runtime() -> None:
    from hlocc import toolchain
    from hlocc.runtime.device import native_library
    from hlocc.targets import parse_target

    def build() -> None:
        with contextlib.suppress(Error):  # the first call tries again, and raises it to the caller
            native_library()

    toolchain.start_workers(host := parse_target("cpu"))
    # Here, since the thread would wait for the GIL after each file that this reads.
    toolchain.fingerprint(host)
    threading.Thread(target=build, name="hlocc runtime").start()
