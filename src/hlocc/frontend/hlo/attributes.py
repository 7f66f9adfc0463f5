"""Turns the text of an HLO instruction's attributes into the attributes of `ir.ops`."""

import contextlib
import re
from collections.abc import Callable
from functools import lru_cache
from typing import Any

from hlocc.errors import ParseError
from hlocc.frontend.checked import attributes_of
from hlocc.frontend.hlo.records import read_record
from hlocc.frontend.hlo.syntax import unquoted
from hlocc.frontend.sharding import checked_mesh, iota_devices, parse_axes, parse_mesh, parse_shardings
from hlocc.frontend.stablehlo.attributes import AttributeReader, as_json
from hlocc.ir import Computation, ops
from hlocc.ir.attributes import ConvDims, WindowDim
from hlocc.ir.printer import HLO_NAMES
from hlocc.ir.sharding import Groups

Attrs = dict[str, Any]

# What guides XLA's own compiler, and does not change the result.
_IGNORED = frozenset(
    "metadata sharding frontend_attributes backend_config control-predecessors statistics origin "
    "original_value parameter_replication kind result_accuracy inferred_dimension constrain_layout "
    "is_composite api_version operand_layout_constraints output_to_operand_aliasing schedule "
    "padding_type literal async_execution_thread execution_thread cross_program_prefetch_index "
    "is_stable convolution_kind".split()
)
_OUR_NAMES = {(opcode, theirs): ours for (opcode, ours), theirs in HLO_NAMES.items()}
_INTEGER = re.compile(r"-?\d{1,19}")
_FLAT_LIST = re.compile(r"\{([^{}]*)\}")
_MLIR_DICTIONARY = re.compile(r"\s*\{\s*[\w.]+\s*=")
_COMMENT = re.compile(r"/\*.*?\*/", re.DOTALL)


def _integers(text: str, separator: str = ",") -> tuple[int, ...]:
    return tuple(map(int, text.split(separator))) if text.strip() else ()


@lru_cache(maxsize=4096)
def plain_value(text: str) -> Any:
    """Returns a number, a truth value, a word, or a list of integers or of such lists."""
    if text.startswith("{"):
        inside = _COMMENT.sub("", text)[1:-1]
        return tuple(map(_integers, _FLAT_LIST.findall(inside))) if "{" in inside else _integers(inside)
    if _INTEGER.fullmatch(text):
        return int(text)
    return {"true": True, "false": False, "none": None}.get(text.lower(), unquoted(text))


@lru_cache(maxsize=4096)
def window(text: str) -> tuple[WindowDim, ...]:
    fields = {key: value.split("x") for key, value in (word.split("=") for word in text.strip("{}").split())}
    sizes = fields.pop("size", [])
    defaults = {"stride": "1", "pad": "0_0", "lhs_dilate": "1", "rhs_dilate": "1", "rhs_reversal": "0"}
    columns = [fields.pop(key, [default] * len(sizes)) for key, default in defaults.items()]
    if fields:
        raise ValueError(f"a window has no field {next(iter(fields))}")
    dims = []
    for size, stride, pad, base, gap, flip in zip(sizes, *columns, strict=True):
        low, high = _integers(pad, "_")
        dims.append(WindowDim(int(size), int(stride), low, high, int(base), int(gap), bool(int(flip))))
    return tuple(dims)


def dim_labels(text: str) -> ConvDims:
    axes: list[Any] = []
    for labels, letters in zip(re.split("_|->", text), ("bf", "io", "bf"), strict=True):
        axes += [*map(labels.index, letters), tuple(labels.index(str(n)) for n in range(len(labels) - 2))]
    return ConvDims(*axes)


@lru_cache(maxsize=256)
def _replica_groups(text: str) -> Groups:
    if text.startswith("["):
        shape, _, devices = text.partition("<=")
        return tuple(map(tuple, iota_devices(devices).reshape(_integers(shape.strip("[]"))).tolist()))
    if text.startswith("mesh["):
        axes, _, rest = text.partition("]")
        ids, _, chosen = rest.rpartition("{")
        mesh = parse_mesh(axes.replace("'", '"'))
        if "device_ids" in ids:
            order = iota_devices(ids).ravel().tolist() if "[" in ids else map(int, re.findall(r"\d+", ids))
            mesh = checked_mesh(mesh.names, mesh.sizes, list(order))
        return mesh.groups(parse_axes(chosen.replace("'", '"'), mesh))
    return tuple(filter(None, plain_value(text)))


def _slice(text: str) -> Attrs:
    ranges = [(*_integers(bounds, ":"), 1)[:3] for bounds in re.findall(r"\[([^\]]*)\]", text)]
    return {key: tuple(r[n] for r in ranges) for n, key in enumerate(("starts", "limits", "strides"))}


def _padding(text: str) -> Attrs:
    edges = [(*_integers(edge, "_"), 0)[:3] for edge in text.split("x")]
    return {key: tuple(edge[n] for edge in edges) for n, key in enumerate(("low", "high", "interior"))}


def backend_config(text: str) -> str:
    """Returns the configuration, as JSON if it is a dictionary, which XLA's FFI writes in MLIR's syntax."""
    text = unquoted(text)
    if _MLIR_DICTIONARY.match(text):
        with contextlib.suppress(ParseError):  # only the call's own handler knows whether that matters
            return as_json(AttributeReader(text, "backend_config").dictionary())
    return text


def precision(levels: str, algorithm: str = "") -> ops.Precision:
    """Returns a product's precision.

    An algorithm that keeps all of f32's bits, at once or in several passes, rules out TF32.
    """
    if "highest" in levels.lower() or re.search(r"dot_f(32|64)_|_x\d", algorithm.lower()):
        return "highest"
    return "high" if "high" in levels.lower() else "default"


def _dimensions(opcode: str, text: str) -> Attrs:
    if "dimensions" in attributes_of(opcode):
        return {"dimensions": plain_value(text)}
    if opcode == "map":
        return {}
    (axis,) = plain_value(text)
    return (
        {"split_dimension": axis, "concat_dimension": axis} if opcode == "all-to-all" else {"dimension": axis}
    )


def _algorithm(opcode: str, text: str) -> Attrs:
    if opcode == "rng-bit-generator":
        return {"algorithm": text.lower().removeprefix("rng_")}
    return {"precision": "highest"} if precision("", text) == "highest" else {}


_READERS: dict[str, Callable[[str, str], Attrs]] = {
    "dimensions": _dimensions,
    "algorithm": _algorithm,
    "slice": lambda _, text: _slice(text),
    "padding": lambda _, text: _padding(text),
    "window": lambda _, text: {"window": window(text)},
    "dim_labels": lambda _, text: {"dim_labels": dim_labels(text)},
    "replica_groups": lambda _, text: {"replica_groups": _replica_groups(text)},
    "operand_precision": lambda _, text: (
        {} if precision(text) == "default" else {"precision": precision(text)}
    ),
    "type": lambda _, text: {"total_order": True} if text == "TOTALORDER" else {},
    "order": lambda _, text: {"total_order": True} if text == "TOTAL" else {},
    "epsilon": lambda _, text: {"epsilon": float(text)},
    "distribution": lambda _, text: {"distribution": text.lower().removeprefix("rng_")},
    "direction": lambda _, text: {"direction": text.upper()},
    "transpose_a": lambda _, text: {"transpose_a": text.upper()},
    "sharding": lambda _, text: {"sharding": parse_shardings(unquoted(text), {})[0]},
    "custom_call_target": lambda _, text: {"target": unquoted(text)},
    "backend_config": lambda _, text: {"backend_config": backend_config(text)},
}


def convert_attributes(opcode: str, written: Attrs) -> Attrs:
    """Returns the op's attributes by name. `written` holds each attribute's text, or the computations that it names."""
    attrs: Attrs = {}
    known = attributes_of(opcode)
    for key, text in written.items():
        if key in _IGNORED and key not in known:
            continue
        if isinstance(text, Computation | tuple):
            found = _computations(opcode, key, written)
        else:
            try:
                if text.startswith('"') and issubclass(ops.OPS[opcode], ops.InternalOp):
                    found = {key: read_record(unquoted(text), ops.OPS[opcode])}
                elif key in _READERS:
                    found = _READERS[key](opcode, text)
                else:
                    found = {_OUR_NAMES.get((opcode, key), key): plain_value(text)}
            except (ValueError, IndexError, TypeError):
                raise ParseError(f"cannot read {key}={text[:60]}") from None
        if not found.keys() <= known.keys():
            raise ParseError(f"the op has no attribute {key}")
        attrs |= found
    return attrs


def _computations(opcode: str, key: str, written: Attrs) -> Attrs:
    if key in ("true_computation", "false_computation"):
        return {"branches": (written["true_computation"], written["false_computation"])}
    if key == "called_computations":
        return {"to_apply": written[key][0]} if written[key] else {}
    return {"to_apply" if key == "calls" else _OUR_NAMES.get((opcode, key), key): written[key]}
