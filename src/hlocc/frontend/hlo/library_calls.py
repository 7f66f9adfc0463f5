"""Turns the library calls in XLA's optimized dumps back into the ops that they came from."""

import json
import math
import re
import struct
from collections.abc import Callable
from dataclasses import replace
from typing import Any

from hlocc.errors import ParseError, UnsupportedError
from hlocc.frontend import checked
from hlocc.frontend.hlo.attributes import backend_config, dim_labels, precision, window
from hlocc.frontend.hlo.syntax import Declared
from hlocc.frontend.hlo.values import HloValue, Written, as_stored, from_stored
from hlocc.ir import DType, Instruction, Shape, build, dtypes, ops
from hlocc.ir.array import Array, apply, expm1, maximum, minimum, rsqrt, where
from hlocc.ir.attributes import ConvDims, WindowDim

_CUDNN_ACTIVATIONS = {0: "", 2: "relu", 3: "relu6", 7: "elu", 8: "leakyrelu"}


def _config(written: Written, section: str = "") -> dict[str, Any]:
    try:
        config = json.loads(backend_config(written.attrs.get("backend_config", "")) or "{}")
    except (ValueError, RecursionError):
        raise ParseError("backend_config is not JSON") from None
    return config.get(section, config)


def _main_result(written: Written) -> Declared:
    return written.result.parts[0] if written.result.parts else written.result


def _with_scratch(written: Written, *results: Instruction) -> Instruction:
    """Appends zeros for the library's scratch memory and status codes."""
    shape = written.result.shape
    if not shape.is_tuple:
        return results[0]
    return build.pack([*results, *(build.full(part, 0) for part in shape.elements[len(results) :])])


def _working_type(dtype: DType) -> DType:
    return dtypes.F32 if dtype.bits < 32 else dtype


def _times(x: Array, factor: complex) -> Array:
    return x if factor == 1 else x * factor


def _activated(x: Array, name: str, slope: float = 0) -> Array:
    match name:
        case "" | "default" | "none":
            return x
        case "relu" | "relu6":
            return maximum(minimum(x, 6) if name == "relu6" else x, 0)
        case "elu" | "leakyrelu":
            return where(x > 0, x, expm1(x) if name == "elu" else x * slope)
        case "silu":
            return x * apply("logistic", x)
        case "gelu":
            gate = apply("tanh", (x + x * (x * x) * 0.044715) * math.sqrt(2 / math.pi))
            return x * ((gate + 1) * 0.5)
    raise UnsupportedError(f"the activation {name} is not supported")


def _saturated(x: Array, dtype: DType) -> Instruction:
    if dtype.bits == 8 and x.dtype.is_float:
        largest = float(dtype.finfo.max) if dtype.is_float else 0
        low, high = dtype.integer_range if dtype.is_integer else (-largest, largest)
        x = minimum(maximum(x, low), high)
        x = apply("round-nearest-even", x) if dtype.is_integer else x
    return x.astype(dtype).inst


def _precision(config: dict[str, Any]) -> str:
    levels = config.get("precision_config", {})
    return precision(str(levels.get("operand_precision", "")), str(levels.get("algorithm", "")))


def _row_bias(bias: HloValue, result: Declared) -> Instruction:
    """Broadcasts a matmul's bias, which runs along the axes that the result stores last."""
    size = bias.inst.shape.size
    row = build.reshape(as_stored(bias), (size,))
    stored = [result.shape.dims[axis] for axis in result.order]
    for axis in range(len(stored)):
        if math.prod(stored[axis:]) == size:
            rows = build.broadcast(build.reshape(row, stored[axis:]), stored, range(axis, len(stored)))
            return from_stored(rows, result)
    return from_stored(build.broadcast(row, (result.shape.size // size, size), (1,)), result)


def _gemm(written: Written) -> Instruction:
    config, result = _config(written, "gemm_backend_config"), _main_result(written)
    (lhs, rhs, *rest), shape = written.values, result.shape
    numbers, attrs = config["dot_dimension_numbers"], dict[str, Any](precision=_precision(config))
    for axes in ("lhs_batch", "lhs_contracting", "rhs_batch", "rhs_contracting"):
        attrs[f"{axes}_dims"] = tuple(map(int, numbers.get(f"{axes}_dimensions", ())))
    dtype, is_f8 = _working_type(shape.dtype), "f8" in written.attrs["custom_call_target"]
    x = Array(checked.instruction("dot", Shape(dtype, shape.dims), [lhs.inst, rhs.inst], attrs))
    addend = Array(rest.pop(0).inst).astype(dtype) if config.get("beta", 0) else None
    scales = [Array(value.inst).astype(dtype) for value in rest if is_f8 and not value.inst.dims]
    for scale in scales[:2]:
        x *= scale
    alpha = config.get("alpha_real", 0)
    x = _times(x, complex(alpha, config.get("alpha_imag", 0)) if dtype.is_complex else alpha)
    x = x + _times(addend, config["beta"]) if addend else x
    epilogue = config.get("epilogue", "DEFAULT").lower().split("_")
    if "bias" in epilogue:
        biases = [value for value in rest if value.inst.dims or not is_f8]
        x += Array(_row_bias(biases[0], result)).astype(dtype)
    extras = [x.astype(written.result.shape.elements[1].dtype).inst] if "aux" in epilogue else []
    x = _activated(x, "".join(word for word in epilogue if word not in ("bias", "aux")))
    if config.get("damax_output"):
        extras.append(abs(x).reduce("maximum", 0, *range(x.rank)).inst)
    if len(scales) > 2 and shape.dtype.bits == 8:
        x *= scales[-1]
    return _with_scratch(written, _saturated(x, shape.dtype), *extras)


class _CudnnCall:
    """A cuDNN call. Its attributes describe the forward convolution, whichever direction it computes."""

    def __init__(self, written: Written) -> None:
        self.written = written
        self.axes = dim_labels(written.attrs["dim_labels"])
        self.window = window(written.attrs.get("window", ""))
        self.groups = int(written.attrs.get("feature_group_count", 1))
        self.shape = _main_result(written).shape
        self.config = _config(written, "cudnn_conv_backend_config")

    def _convolve(self, lhs: Instruction, rhs: Instruction, op: ops.Convolution) -> Array:
        op = replace(op, precision=precision(self.written.attrs.get("operand_precision", "")))
        dtype = _working_type(self.shape.dtype)
        x = Array(build.make(op, lhs, rhs, shape=Shape(dtypes.S32 if lhs.dtype.is_integer else dtype)))
        return _times(x.astype(dtype), self.config.get("conv_result_scale", 1))

    def _finish(self, x: Array) -> Instruction:
        return _with_scratch(self.written, _saturated(x, self.shape.dtype))

    def forward(self) -> Instruction:
        image, kernel, *rest = self.written.operands
        x = self._convolve(image, kernel, ops.Convolution(self.axes, self.window, self.groups))
        if rest:
            x += Array(build.broadcast(rest[0], x.dims, [self.axes.output_feature])).astype(x.dtype)
        if len(rest) > 1:
            x += _times(Array(rest[1]).astype(x.dtype), self.config.get("side_input_scale", 0))
        mode = self.config.get("activation_mode", 0)
        name = _CUDNN_ACTIVATIONS.get(mode) if type(mode) is int else mode[1:]
        return self._finish(_activated(x, str(name).lower(), self.config.get("leakyrelu_alpha", 0)))

    def backward_input(self) -> Instruction:
        (gradient, kernel), axes = self.written.operands, self.axes
        dims = []
        for w, image_axis, output_axis in zip(self.window, axes.input_spatial, axes.output_spatial):
            low = (w.size - 1) * w.window_dilation - w.low
            high = self.shape.dims[image_axis] + w.low - (gradient.dims[output_axis] - 1) * w.stride - 1
            dims.append(WindowDim(w.size, 1, low, high, w.stride, w.window_dilation, not w.reversed))
        # Each group's input and output features change places.
        kernel = build.transpose(kernel, (axes.kernel_output, axes.kernel_input, *axes.kernel_spatial))
        outputs, inputs, *sizes = kernel.dims
        kernel = build.reshape(kernel, (self.groups, outputs // self.groups, inputs, *sizes))
        kernel = build.transpose(kernel, (1, 0, *range(2, len(sizes) + 3)))
        kernel = build.reshape(kernel, (outputs // self.groups, self.groups * inputs, *sizes))
        labels = ConvDims(*axes[6:], 0, 1, tuple(range(2, len(sizes) + 2)), *axes[:3])
        return self._finish(
            self._convolve(gradient, kernel, ops.Convolution(labels, tuple(dims), self.groups))
        )

    def backward_filter(self) -> Instruction:
        (image, gradient), axes = self.written.operands, self.axes
        dims = []
        for w, image_axis, output_axis in zip(self.window, axes.input_spatial, axes.output_spatial):
            size = gradient.dims[output_axis]
            reach = (w.size - 1) * w.window_dilation + (size - 1) * w.stride + 1
            high = reach - image.dims[image_axis] - w.low
            dims.append(WindowDim(size, w.window_dilation, w.low, high, 1, w.stride))
        labels = ConvDims(axes.input_feature, axes.input_batch, axes.input_spatial, *axes[6:], *axes[3:6])
        x = self._convolve(
            image, gradient, ops.Convolution(labels, tuple(dims), batch_group_count=self.groups)
        )
        flipped = tuple(axis for axis, w in zip(axes.kernel_spatial, self.window) if w.reversed)
        return self._finish(x.flip(*flipped) if flipped else x)


def _triangular_solve(written: Written) -> Instruction:
    config = _config(written)
    attrs: dict[str, Any] = {
        key: config[key] for key in ("left_side", "lower", "unit_diagonal", "transpose_a") if key in config
    }
    shape = _main_result(written).shape
    return _with_scratch(written, checked.instruction("triangular-solve", shape, written.operands, attrs))


def _cholesky(written: Written) -> Instruction:
    lower = bool(_config(written).get("lower"))
    return _with_scratch(written, build.make(ops.Cholesky(lower=lower), written.operands[0]))


def _radix_sort(written: Written) -> Instruction:
    descending = re.search(
        r'"descending"\s*:\s*true', backend_config(written.attrs.get("backend_config", ""))
    )
    operands = written.operands
    comparator = build.trace(
        "order",
        [Shape(x.dtype) for x in operands for _ in range(2)],
        lambda a, b, *_: build.make(ops.Compare("GT" if descending else "LT", a.dtype.is_float), a, b),
    )
    axis = operands[0].shape.rank - 1
    result = build.make(ops.Sort(axis, to_apply=comparator, is_stable=True), *operands)
    return _with_scratch(written, *build.unpack(result))


def _top_k(written: Written) -> Instruction:
    result = build.make(ops.TopK(int(_main_result(written).shape.dims[-1])), written.operands[0])
    return result if len(written.result.parts) == 2 else _with_scratch(written, *build.unpack(result))


def _layer_norm(written: Written) -> Instruction:
    """Normalizes over the last axis. The epsilon is given as the bits of an f32."""
    config, shape = _config(written, "onednn_layer_norm_config"), written.result.shape
    x, scale, shift = (Array(x).astype(dtypes.F32) for x in written.operands)
    (epsilon,) = struct.unpack("<f", int(config.get("epsilon_typecast", 0)).to_bytes(4, "little"))
    x -= x.sum(-1, keepdims=True) / x.dims[-1]
    variance = (x * x).sum(-1, keepdims=True) / x.dims[-1]
    return (x * rsqrt(variance + epsilon) * scale + shift).astype(shape.dtype).inst


LIBRARY_CALLS: dict[str, Callable[[Written], Instruction]] = {
    "__cublas$gemm": _gemm,
    "__cublas$lt$matmul": _gemm,
    "__cublas$lt$matmul$f8": _gemm,
    "__cublas$triangularSolve": _triangular_solve,
    "__cusolver$cholesky": _cholesky,
    "__cudnn$convForward": lambda written: _CudnnCall(written).forward(),
    "__cudnn$convBiasActivationForward": lambda written: _CudnnCall(written).forward(),
    "__cudnn$convBackwardInput": lambda written: _CudnnCall(written).backward_input(),
    "__cudnn$convBackwardFilter": lambda written: _CudnnCall(written).backward_filter(),
    "__cub$DeviceRadixSort": _radix_sort,
    "xla.gpu.ext.cub_sort_keys": _radix_sort,
    "xla.gpu.ext.cub_sort_pairs": _radix_sort,
    "__gpu$TopK": _top_k,
    "TopK": _top_k,
    "__onednn$layernorm": _layer_norm,
}
