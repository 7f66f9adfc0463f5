"""Prints modules as HLO text. XLA reads the ops that it has, and hlocc's parser all of them."""

import re
from collections.abc import Iterator, Sequence
from dataclasses import fields
from typing import Any

import numpy as np

from hlocc.ir import dtypes, ops
from hlocc.ir.attributes import ConvDims, WindowDim
from hlocc.ir.graph import Computation, Instruction, Module
from hlocc.ir.shape import Shape

_NOT_IN_NAMES = re.compile(r"[^A-Za-z0-9_.-]")
_WORD = re.compile(r"[A-Za-z_]\w*", re.ASCII)
_ESCAPED = re.compile(rb'[^ -~]|["\\]')
_SHORT_CONSTANT = 16


def print_module(module: Module, *, locations: bool = False, large_constants: bool = True) -> str:
    printer = Printer(locations, large_constants)
    header = [f"HloModule {_legal(module.name, 'module')}"]
    if module.donations:
        header.append(f"input_output_alias={{ {', '.join(_aliases(module))} }}")
    counts = {"replica_count": module.replicas, "num_partitions": module.partitions}
    header += [f"{key}={count}" for key, count in counts.items() if count != 1]
    bodies = [printer.computation(each) for each in module.computations(sealed=True)]
    bodies[-1] = f"ENTRY {bodies[-1]}"
    return "\n\n".join([", ".join(header), *bodies]) + "\n"


def leaf_indices(shape: Shape) -> list[tuple[int, ...]]:
    """Returns the path through the tuples to each leaf."""
    if not shape.is_tuple:
        return [()]
    return [(n, *path) for n, element in enumerate(shape.elements) for path in leaf_indices(element)]


def _aliases(module: Module) -> Iterator[str]:
    parameters = [(n, path) for n, p in enumerate(module.entry.parameters) for path in leaf_indices(p.shape)]
    results = leaf_indices(module.entry.root.shape)
    for parameter, result in sorted(module.donations.items()):
        number, path = parameters[parameter]
        yield f"{_braced(results[result])}: ({number}, {_braced(path)}, may-alias)"


def _braced(numbers: Sequence[Any]) -> str:
    return "{" + ",".join(map(str, numbers)) + "}"


def quoted(text: str) -> str:
    data = text.encode(errors="backslashreplace")
    escaped = _ESCAPED.sub(lambda c: b"\\" + c[0] if c[0] in b'"\\' else b"\\%03o" % c[0][0], data)
    return f'"{escaped.decode()}"'


def _legal(name: str, stem: str) -> str:
    name = _NOT_IN_NAMES.sub("_", name)
    return name if _WORD.match(name) else f"{stem}.{name}" if name else stem


class _Names(dict[Any, str]):
    def __init__(self) -> None:
        self.uses: dict[str, int] = {}

    def give(self, thing: Instruction | Computation, stem: str) -> str:
        name = wanted = _legal(thing.name, stem)
        while name in self.uses:
            self.uses[wanted] += 1
            name = f"{wanted}.{self.uses[wanted]}"
        self.uses[name] = 0
        self[thing] = f"%{name}"
        return self[thing]


class Printer:
    """Gives each instruction and computation a distinct name when it first meets it."""

    def __init__(self, locations: bool = False, large_constants: bool = True) -> None:
        self.locations = locations
        self.large_constants = large_constants
        self._computations = _Names()
        self._values = _Names()

    def computation(self, computation: Computation) -> str:
        self._values = _Names()
        lines = [f"{self._value(computation)} {{"]
        for inst in computation.instructions:
            lines.append(f"  {'ROOT ' if inst is computation.root else ''}{self.instruction(inst)}")
        return "\n".join([*lines, "}"])

    def instruction(self, inst: Instruction) -> str:
        if isinstance(inst.op, ops.Constant):
            array = inst.op.literal.array
            inside = _literal(array) if self.large_constants or array.size <= _SHORT_CONSTANT else "{...}"
        elif isinstance(inst.op, ops.Parameter):
            inside = str(inst.op.number)
        else:
            inside = ", ".join(map(self._name, inst.operands))
        parts = [f"{self._name(inst)} = {inst.shape} {inst.opcode}({inside})", *self._attributes(inst)]
        if self.locations and (place := inst.location):
            column = f" source_column={place.column}" if place.column else ""
            parts.append(f"metadata={{source_file={quoted(place.file)} source_line={place.line}{column}}}")
        return ", ".join(parts)

    def _name(self, inst: Instruction) -> str:
        return self._values.get(inst) or self._values.give(inst, inst.opcode)

    def _attributes(self, inst: Instruction) -> Iterator[str]:
        op, printed = inst.op, list[str]()
        match op:
            case ops.Constant() | ops.Parameter():
                return
            case ops.Slice(starts, limits, strides):
                bounds = zip(starts, limits, strides)
                ranges = [f"[{a}:{b}]" if step == 1 else f"[{a}:{b}:{step}]" for a, b, step in bounds]
                yield f"slice={{{', '.join(ranges)}}}"
                return
            case ops.Pad(low, high, interior) if inst.dims:
                yield "padding=" + "x".join("_".join(map(str, edge)) for edge in zip(low, high, interior))
                return
            case ops.AllToAll(split, concat) if split is not None and split == concat:
                yield f"dimensions={{{split}}}"
                printed = ["split_dimension", "concat_dimension"]
        for field in sorted(fields(op), key=lambda field: bool(field.kw_only)):
            value = getattr(op, field.name)
            if field.name not in printed and (field.name in _NEVER_OMITTED or value != field.default):
                yield self._attribute(inst, field.name, value)

    def _attribute(self, inst: Instruction, key: str, value: Any) -> str:
        match key, value:
            case _ if isinstance(inst.op, ops.InternalOp) and not isinstance(value, int | Computation):
                return f"{key}={quoted(repr(value))}"
            case "window", tuple() if all(isinstance(dim, WindowDim) for dim in value):
                return f"window={{{_window(value)}}}"
            case "dim_labels", ConvDims():
                return f"dim_labels={_dim_labels(value)}"
            case "dimension", int():
                return f"dimensions={{{value}}}"
            case "precision", str():
                return f"operand_precision={{{value},{value}}}"
            case "total_order", True:
                return "type=TOTALORDER"
            case "algorithm" | "distribution", str() if inst.opcode.startswith("rng"):
                return f"{key}=rng_{value}"
            case "target" | "backend_config", str():
                return f"{hlo_name(inst.opcode, key)}={quoted(value)}"
            case "to_apply", Computation() if inst.opcode == "custom-call":
                return f"called_computations={{{self._value(value)}}}"
            case "branches", (yes, no) if (
                inst.opcode == "conditional" and inst.operands[0].dtype is dtypes.PRED
            ):
                return f"true_computation={self._value(yes)}, false_computation={self._value(no)}"
        return f"{hlo_name(inst.opcode, key)}={self._value(value)}"

    def _value(self, value: Any) -> str:
        if isinstance(value, Computation):
            return self._computations.get(value) or self._computations.give(value, "computation")
        if value is None or isinstance(value, bool):
            return str(value).lower()
        if isinstance(value, int | float | np.number | Shape | dtypes.DType):
            return str(value)
        if isinstance(value, tuple | list):
            return _braced([self._value(item) for item in value])
        return value if isinstance(value, str) and _WORD.fullmatch(value) else quoted(str(value))


# XLA's parser requires these even when they hold the default.
_NEVER_OMITTED = frozenset(
    "dimensions offset_dims collapsed_slice_dims start_index_map index_vector_dim update_window_dims "
    "inserted_window_dims scatter_dims_to_operand_dims algorithm largest transpose_a".split()
)

HLO_NAMES = {
    ("dynamic-slice", "sizes"): "dynamic_slice_sizes",
    ("custom-call", "target"): "custom_call_target",
    ("custom-call", "has_side_effect"): "custom_call_has_side_effect",
    ("conditional", "branches"): "branch_computations",
    ("switch", "branches"): "branch_computations",
}


def hlo_name(opcode: str, key: str) -> str:
    return HLO_NAMES.get((opcode, key), key)


def _window(window: Sequence[WindowDim]) -> str:
    columns: dict[str, tuple[list[Any], Any]] = {
        "size": ([w.size for w in window], None),
        "stride": ([w.stride for w in window], 1),
        "pad": ([f"{w.low}_{w.high}" for w in window], "0_0"),
        "lhs_dilate": ([w.base_dilation for w in window], 1),
        "rhs_dilate": ([w.window_dilation for w in window], 1),
        "rhs_reversal": ([int(w.reversed) for w in window], 0),
    }
    return " ".join(
        f"{key}={'x'.join(map(str, values))}"
        for key, (values, default) in columns.items()
        if any(value != default for value in values)
    )


def _dim_labels(axes: ConvDims) -> str:
    def labels(letters: str, first: int, second: int, spatial: tuple[int, ...]) -> str:
        names = [*letters, *map(str, range(len(spatial)))]
        return "".join(name for _, name in sorted(zip((first, second, *spatial), names)))

    return f"{labels('bf', *axes[:3])}_{labels('io', *axes[3:6])}->{labels('bf', *axes[6:])}"


def _literal(array: np.ndarray) -> str:
    words = _words(array.reshape(-1))
    for axis in reversed(range(array.ndim)):
        size, rows = array.shape[axis], int(np.prod(array.shape[:axis]))
        words = ["{" + ", ".join(words[row * size : (row + 1) * size]) + "}" for row in range(rows)]
    return words[0]


def _words(values: np.ndarray) -> list[str]:
    dtype = dtypes.BY_NUMPY[values.dtype]
    if dtype.is_complex:
        return [f"({real}, {imag})" for real, imag in zip(_words(values.real), _words(values.imag))]
    if dtype is dtypes.PRED:
        return ["true" if value else "false" for value in values.tolist()]
    if dtype.is_integer:
        return list(map(str, (values.astype(np.int8) if dtype.is_narrow else values).tolist()))
    with np.errstate(all="ignore"):
        wide = values if dtype.bits >= 32 else values.astype(np.float32)
    words = wide.astype(str).tolist()
    for place in np.flatnonzero(np.isnan(wide)):
        words[place] = ("-nan" if np.signbit(wide[place]) else "nan") + _payload(
            values[place : place + 1].copy()
        )
    return words


def _payload(nan: np.ndarray) -> str:
    mantissa = {"f16": 10, "bf16": 7, "f32": 23, "f64": 52}.get(dtypes.BY_NUMPY[nan.dtype].name)
    if mantissa is None:
        return ""
    payload = int(nan.view(f"u{nan.itemsize}")[0]) % (1 << mantissa)
    return "" if payload == 1 << mantissa - 1 else f"({payload:#x})"
