"""The products that a matrix library must get right before hlocc trusts it."""

from collections.abc import Callable
from typing import Any

import numpy as np

from hlocc.ir import dtypes
from hlocc.runtime.device import Device
from hlocc.runtime.libraries import Run

_M, _N, _K, _BATCHES = 48, 40, 56, 2
_WORKSPACE_BYTES = 1 << 20
Prepare = Callable[[dict[str, Any]], Run | None]  # None if the library has no algorithm


def find_fault(prepare: Prepare, device: Device) -> str:
    """What is wrong, if anything. Each type, each operand layout and each part of the epilogue is tried."""
    trials = [
        ("bf16", (False, False), "gelu"),
        ("bf16", (True, False), None),
        ("f16", (False, True), None),
        ("f32", (True, True), None),
        ("f64", (False, False), None),
    ]
    for dtype, transposed, activation in trials:
        if not _is_right(prepare, device, dtype, transposed, activation):
            return f"a wrong {dtype} product"
    return ""


def _is_right(
    prepare: Prepare, device: Device, dtype: str, transposed: tuple[bool, bool], activation: str | None
) -> bool:
    rng, numpy_type = np.random.default_rng(0), dtypes.by_name(dtype).numpy
    a, b, c = (rng.integers(-2, 3, (_BATCHES, *shape)) / 4 for shape in ((_M, _K), (_K, _N), (_M, _N)))
    bias = np.zeros(_M) if dtype == "f64" else rng.integers(-2, 3, _M) / 4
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
    config |= {"bias": {"argument": 4} if bias.any() else None, "activation": activation}
    run = prepare(config | {"workspace_bytes": _WORKSPACE_BYTES})
    if run is None:
        return True
    arrays = [*(device.put(x.astype(numpy_type)) for x in (*stored, bias)), device.empty(_WORKSPACE_BYTES)]
    run([array.address for array in arrays], device.stream)
    return bool(np.allclose(np.asarray(arrays[3]).astype(float).mT, expected, rtol=0.01, atol=0.01))
