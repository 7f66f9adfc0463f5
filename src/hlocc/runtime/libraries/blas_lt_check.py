"""The products that a matrix library must get right before hlocc trusts it."""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from hlocc.ir import dtypes
from hlocc.runtime import rocm
from hlocc.runtime.device import Device
from hlocc.runtime.libraries import Run
from hlocc.targets import parse_target

_M, _N, _K, _BATCHES = 48, 40, 56, 2
_WORKSPACE_BYTES = 1 << 20
Prepare = Callable[[dict[str, Any]], Run | None]  # None if the library has no algorithm
_TRIALS = (
    ("bf16", (False, False), "gelu"),
    ("bf16", (True, False), None),
    ("f16", (False, True), None),
    ("f32", (True, True), None),
)


def trials(prepare: Prepare, device: Device) -> Iterator[tuple[str, bool]]:
    """Tries each operand layout, each part of the epilogue, and each type that the library gets on this chip."""
    for dtype, transposed, activation in _TRIALS:
        if not rocm.limit_on(rocm.Call(rocm.HIPBLASLT, dtype), parse_target(device.chip)):
            is_right = _is_right(prepare, device, dtype, transposed, activation)
            if is_right is not None:
                yield f"{dtype} product", is_right


def _is_right(
    prepare: Prepare, device: Device, dtype: str, transposed: tuple[bool, bool], activation: str | None
) -> bool | None:
    rng, numpy_type = np.random.default_rng(0), dtypes.by_name(dtype).numpy
    a, b, c = (rng.integers(-2, 3, (_BATCHES, *shape)) / 4 for shape in ((_M, _K), (_K, _N), (_M, _N)))
    bias = rng.integers(-2, 3, _M) / 4
    expected = 0.5 * a @ b + 2 * c + bias[:, None]
    if activation:
        expected *= 0.5 + 0.5 * np.tanh(np.sqrt(2 / np.pi) * (expected + 0.044715 * expected**3))
    # A row-major array is the column-major form of its transpose.
    flags = (*transposed, False, False)
    stored = [x if flag else x.mT for x, flag in zip((a, b, c, np.zeros_like(c)), flags)]
    config: dict[str, Any] = {
        name: {"argument": number, "type": dtype, "transposed": flag, "offset_bytes": 0}
        | {"pitch": x.shape[2], "batch_stride": x[0].size}
        for number, (name, x, flag) in enumerate(zip("abcd", stored, flags))
    }
    config |= {"m": _M, "n": _N, "k": _K, "batches": _BATCHES, "alpha": 0.5, "beta": 2.0, "tf32": False}
    config |= {"bias": {"argument": 4}, "activation": activation}
    run = prepare(config | {"workspace_bytes": _WORKSPACE_BYTES})
    if run is None:
        return None
    arrays = [*(device.put(x.astype(numpy_type)) for x in (*stored, bias)), device.empty(_WORKSPACE_BYTES)]
    run([array.address for array in arrays], device.stream)
    return bool(np.allclose(np.asarray(arrays[3]).astype(float).mT, expected, rtol=0.01, atol=0.01))
