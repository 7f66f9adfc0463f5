"""The StableHLO and CHLO operations that are one op of the IR, and their attributes."""

import re
from collections.abc import Callable, Sequence
from functools import lru_cache
from typing import Any

from hlocc.frontend import checked
from hlocc.frontend.stablehlo.attributes import Dense, as_json
from hlocc.frontend.stablehlo.syntax import Operation
from hlocc.ir import Computation, Instruction, Shape, build
from hlocc.ir.attributes import ConvDims, WindowDim
from hlocc.ir.ops import ELEMENTWISE, OPS

Attrs = dict[str, Any]

_RENAMED = {
    "broadcast_in_dim": "broadcast",
    "dot_general": "dot",
    "top_k": "topk",
    "create_token": "after-all",
    "bessel_i1e": "bessel-i1e",
}
_SAME_NAME = (
    "iota bitcast-convert broadcast reshape transpose reverse slice pad concatenate dynamic-slice copy "
    "dynamic-update-slice gather scatter reduce reduce-window select-and-scatter sort topk dot convolution "
    "tuple get-tuple-element map after-all custom-call fft cholesky triangular-solve batch-norm-training "
    "batch-norm-inference batch-norm-grad rng-bit-generator ragged-dot replica-id partition-id all-reduce "
    "reduce-scatter all-gather all-to-all collective-broadcast collective-permute"
)
_OPCODES = (ELEMENTWISE - {"reinterpret"}) | set(_SAME_NAME.split())

# The bounds of StableHLO's checks when they are written as custom calls.
_CHECK_BOUNDS = {
    "check.expect_eq": {},
    "check.expect_almost_eq": {"tolerance": 0.001},
    "check.expect_close": {"min_ulp_difference": 0, "max_ulp_difference": 3},
}


def opcode_of(name: str) -> str:
    short = name.partition(".")[2]
    return _RENAMED.get(short) or short.replace("_", "-")


@lru_cache(maxsize=1 << 10)
def is_plain_op(name: str) -> bool:
    return name.startswith(("stablehlo.", "chlo.")) and opcode_of(name) in _OPCODES


def result_shape(op: Operation) -> Shape:
    return op.types[0] if len(op.types) == 1 else Shape.tuple_of(op.types)


def get(attrs: Attrs, names: str, default: Any = ...) -> Any:
    """Returns an attribute by its pretty or its generic name, with a dense array as nested tuples."""
    for name in names.split():
        if name in attrs:
            return attrs[name].values() if isinstance(attrs[name], Dense) else attrs[name]
    if default is ...:
        raise KeyError(names.split()[-1])
    return default


def _renaming(**names: str) -> Callable[[Operation], Attrs]:
    return lambda op: {ours: get(op.attrs, theirs) for ours, theirs in names.items()}


def comparison(op: Operation) -> Attrs:
    words = op.bare or [op.attrs["comparison_direction"], op.attrs.get("compare_type")]
    return {"direction": words[0], "total_order": "TOTALORDER" in words}


def _slice(op: Operation) -> Attrs:
    if not op.bare:
        return _renaming(starts="start_indices", limits="limit_indices", strides="strides")(op)
    return {key: tuple(r[i] for r in op.bare[0]) for i, key in enumerate(("starts", "limits", "strides"))}


def precision(op: Operation) -> str:
    levels, algorithm = get(op.attrs, "precision precision_config", ()), op.attrs.get("algorithm")
    if algorithm:
        # An algorithm that keeps all of f32's bits, at once or in several passes, rules out TF32.
        exact = algorithm["lhs_precision_type"] in ("f32", "f64") or algorithm["num_primitive_operations"] > 1
        return "highest" if exact else "default"
    return "highest" if "HIGHEST" in levels else "high" if "HIGH" in levels else "default"


def _dot(op: Operation) -> Attrs:
    attrs: Attrs = {"precision": precision(op)}
    numbers = get(op.attrs, "dot_dimension_numbers ragged_dot_dimension_numbers", {})
    numbers = numbers.get("dot_dimension_numbers", {}) | numbers
    for ours, theirs in (("batch", "batching"), ("contracting", "contracting")):
        for side, axes in zip(("lhs", "rhs"), op.attrs.get(f"{theirs}_dims", ((), ())), strict=True):
            attrs[f"{side}_{ours}_dims"] = numbers.get(f"{side}_{theirs}_dimensions", axes)
    for role in ("lhs_ragged", "rhs_group"):
        if f"{role}_dimensions" in numbers:
            attrs[f"{role}_dims"] = numbers[f"{role}_dimensions"]
    return attrs


def _window(attrs: Attrs, sizes: Sequence[int]) -> tuple[WindowDim, ...]:
    ones = (1,) * len(sizes)
    columns = zip(
        sizes,
        get(attrs, "stride window_strides", None) or ones,
        get(attrs, "pad padding", None) or ((0, 0),) * len(sizes),
        get(attrs, "lhs_dilate lhs_dilation base_dilations", None) or ones,
        get(attrs, "rhs_dilate rhs_dilation window_dilations", None) or ones,
        get(attrs, "reverse window_reversal", None) or (False,) * len(sizes),
        strict=True,
    )
    return tuple(
        WindowDim(size, step, low, high, base, gap, bool(flip))
        for size, step, (low, high), base, gap, flip in columns
    )


def _convolution(op: Operation, kernel: Shape) -> Attrs:
    numbers, axes = get(op.attrs, "dim_numbers dimension_numbers"), list[Any]()
    if isinstance(numbers, dict):
        for side, roles in zip(("input", "kernel", "output"), _RAW_ROLES):
            axes += [numbers.get(f"{side}_{role}_dimension", 0) for role in roles]
            axes.append(numbers.get(f"{side}_spatial_dimensions", ()))
    else:
        for labels, letters in zip(numbers, ("bf", "io", "bf")):
            axes += [*map(labels.index, letters), tuple(labels.index(str(i)) for i in range(len(labels) - 2))]
    dim_labels = ConvDims(*axes)
    sizes = [kernel.dims[axis] for axis in dim_labels.kernel_spatial]
    window = _window(op.attrs.get("window", op.attrs), sizes)
    return {"dim_labels": dim_labels, "window": window, "precision": precision(op)}


_RAW_ROLES = (("batch", "feature"), ("input_feature", "output_feature"), ("batch", "feature"))


def _windowed(op: Operation) -> Attrs:
    return {"window": _window(op.attrs, get(op.attrs, "window_dimensions", ()))}


def _reduce_precision(op: Operation) -> Attrs:
    if "format" not in op.attrs:
        return {}
    exponent, mantissa = re.findall(r"\d+", op.attrs["format"])
    return {"exponent_bits": int(exponent), "mantissa_bits": int(mantissa)}


def custom_call_target(op: Operation) -> str:
    return str(op.bare[0] if op.bare else op.attrs["call_target_name"])


def _custom_call(op: Operation) -> Attrs:
    target = custom_call_target(op)
    config = _CHECK_BOUNDS.get(
        target, op.attrs.get("mhlo.backend_config") or op.attrs.get("backend_config", "")
    )
    if not isinstance(config, str):
        config = as_json(config)
    effect = target in _CHECK_BOUNDS or op.attrs.get("has_side_effect", False)
    return {"target": target, "backend_config": config, "has_side_effect": effect}


def collective(op: Operation) -> Attrs:
    handle = op.attrs.get("channel_handle", {}).get("handle", 0)
    attrs: Attrs = {"channel_id": handle if handle > 0 else None}
    if op.name != "stablehlo.collective_permute":
        # Groups of unequal size are padded with -1.
        groups = [tuple(n for n in group if n != -1) for group in get(op.attrs, "replica_groups", ())]
        attrs["replica_groups"] = tuple(filter(None, groups))
    if dimension := {"all_gather_dim", "scatter_dimension"} & op.attrs.keys():
        attrs["dimension"] = op.attrs[min(dimension)]
    return attrs


def _batch_norm(op: Operation) -> Attrs:
    return {"epsilon": float(op.attrs["epsilon"])}


_ATTRIBUTES: dict[str, Callable[[Operation], Attrs]] = {
    "broadcast": _renaming(dimensions="dims broadcast_dimensions"),
    "transpose": _renaming(dimensions="dims permutation"),
    "reverse": _renaming(dimensions="dims dimensions"),
    "iota": _renaming(iota_dimension="dim iota_dimension"),
    "concatenate": _renaming(dimension="dim dimension"),
    "dynamic-slice": _renaming(sizes="sizes slice_sizes"),
    "pad": _renaming(
        low="low edge_padding_low", high="high edge_padding_high", interior="interior interior_padding"
    ),
    "fft": _renaming(fft_type="type fft_type", fft_length="length fft_length"),
    "rng-bit-generator": lambda op: {"algorithm": get(op.attrs, "algorithm rng_algorithm").lower()},
    "get-tuple-element": lambda op: {"index": op.bare[0][0]} if op.bare else {},
    "gather": lambda op: op.attrs["dimension_numbers"],
    "scatter": lambda op: op.attrs["scatter_dimension_numbers"],
    "custom-call": _custom_call,
    "compare": comparison,
    "reduce-precision": _reduce_precision,
    "slice": _slice,
    **dict.fromkeys(("dot", "ragged-dot"), _dot),
    **dict.fromkeys(("reduce-window", "select-and-scatter"), _windowed),
    **dict.fromkeys(("batch-norm-training", "batch-norm-inference", "batch-norm-grad"), _batch_norm),
    **dict.fromkeys([opcode for opcode in _OPCODES if OPS[opcode].is_collective], collective),
}


def convert_operation(op: Operation, operands: list[Instruction], regions: list[Computation]) -> Instruction:
    opcode, shape = opcode_of(op.name), result_shape(op)
    attrs = {key: get(op.attrs, key) for key in checked.attributes_of(opcode) if key in op.attrs}
    if opcode == "convolution":
        attrs |= _convolution(op, operands[1].shape)
    elif opcode in _ATTRIBUTES:
        attrs |= _ATTRIBUTES[opcode](op)
    if opcode == "sort":
        axis = attrs.get("dimension", -1)
        attrs["dimension"] = axis + operands[0].shape.rank if axis < 0 else axis
    if "applies" in op.attrs:
        regions = [build.combiner(opcode_of(op.attrs["applies"]), shape.dtype)]
    attrs.update(zip(("select", "scatter") if len(regions) == 2 else ("to_apply",), regions))
    if opcode in ("reduce", "reduce-window", "scatter", "select-and-scatter"):
        operands = _promoted(opcode, operands, shape)
    return checked.instruction(opcode, shape, operands, attrs)


def _promoted(opcode: str, operands: list[Instruction], shape: Shape) -> list[Instruction]:
    """Converts the operands to the combiner's type, which StableHLO allows to be wider."""
    types = [leaf.dtype for leaf in shape.leaves()]
    if opcode == "select-and-scatter":
        wanted = [operands[0].dtype, *types * 2]
    else:
        wanted = [*types, operands[len(types)].dtype, *types] if opcode == "scatter" else types * 2
    if len(wanted) != len(operands):
        return operands
    return [build.convert(x, t) if x.dtype.bits < t.bits else x for x, t in zip(operands, wanted)]
