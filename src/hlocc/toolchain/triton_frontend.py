"""A user's `@triton.jit` function to Triton IR.

It runs in the user's process, since the function cannot be sent to a worker. It does not reach LLVM.
"""

import dataclasses
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import triton
from triton.compiler import ASTSource
from triton.runtime.autotuner import Autotuner, Heuristics

from hlocc.dsl.triton.formats import NAMES
from hlocc.errors import UnsupportedError, UsageError
from hlocc.ir import DType, dtypes
from hlocc.kernels.user.op import Argument, TritonCode
from hlocc.targets import Target
from hlocc.toolchain.triton_backend import backend_for, module_from_ast

Grid = int | Sequence[int]

_ELEMENT_TYPES = {dtype: names[0] for dtype, names in NAMES.items()} | {
    dtypes.PRED: "u1",
    dtypes.S16: "i16",
    dtypes.U16: "u16",
    dtypes.U64: "u64",
}
_DEFAULT_OPTIONS = {"enable_fp_fusion": True, "sanitize_overflow": False}


@dataclasses.dataclass(frozen=True)
class Pointer:
    """An array among a kernel's arguments. Heuristics may ask for its `shape` and `dtype`."""

    argument: Argument
    element: DType
    shape: tuple[int, ...]

    @property
    def dtype(self) -> Any:
        return self.element.numpy


class Configured(NamedTuple):
    function: Any  # a plain `triton.jit` function
    values: dict[str, Any]  # its arguments and the options of Triton's back end, by name


def configure(kernel: Any, values: Mapping[str, Any]) -> Configured:
    """Applies a kernel's decorators. Of an autotuner's configurations it takes the first that is not pruned."""
    values = dict(values)
    while isinstance(kernel, Autotuner | Heuristics):
        if isinstance(kernel, Heuristics):
            for name, heuristic in kernel.values.items():
                values[name] = heuristic(values)
        else:
            values |= _first_configuration(kernel, values).all_kwargs()
        kernel = kernel.fn
    if not isinstance(kernel, triton.JITFunction) or kernel.is_gluon():
        raise UnsupportedError(f"a kernel must be a triton.jit function, not a {type(kernel).__name__}")
    defaults = {parameter.name: parameter.default for parameter in kernel.params if parameter.has_default}
    return Configured(kernel, defaults | values)


def _first_configuration(tuner: Any, values: dict[str, Any]) -> Any:
    tuner.nargs = values
    for candidate in tuner.prune_configs({}):
        if all(values.get(name, value) == value for name, value in candidate.kwargs.items()):
            if candidate.pre_hook:
                raise UnsupportedError("a triton.Config with a pre_hook cannot be compiled")
            return candidate
    raise UsageError("none of the kernel's autotuning configurations agrees with its arguments")


def translate(
    kernel: Configured, grid: Grid | Callable[[dict[str, Any]], Grid], target: Target
) -> TritonCode:
    function, values = kernel
    if missing := [name for name in function.arg_names if name not in values]:
        raise UsageError(f"{function.__name__} got no value for {', '.join(missing)}")
    backend = backend_for(target)
    known = vars(backend.parse_options(_DEFAULT_OPTIONS))
    chosen = {name: x for name, x in values.items() if name in known and name not in function.arg_names}
    if chosen.pop("num_ctas", 1) != 1:
        raise UnsupportedError(f"{function.__name__} asks for num_ctas, and hlocc launches no clusters")
    chosen.pop("debug", None)
    options = backend.parse_options(_DEFAULT_OPTIONS | chosen)
    signature = _Signature()
    types = {
        parameter.name: signature.add(values[parameter.name], (number,), parameter)
        for number, parameter in enumerate(function.params)
    }
    with triton.knobs.compilation.scope():
        # Whatever the environment says, faults name the line.
        triton.knobs.compilation.disable_line_info = False
        module = module_from_ast(ASTSource(function, types, signature.constants), backend, options)
    others = {name: x for name, x in chosen.items() if name not in ("num_warps", "num_stages")}
    return TritonCode(
        text=str(module),
        vendor=target.vendor,
        arguments=tuple(signature.arguments),
        grid=three_axes(grid(values) if callable(grid) else grid),
        warps=options.num_warps,
        stages=options.num_stages,
        options=tuple(sorted(others.items())),
    )


def three_axes(grid: Grid) -> tuple[int, int, int]:
    sizes = list(grid) if isinstance(grid, Sequence) else [grid]
    if len(sizes) > 3:
        raise UsageError(f"a grid has at most three axes, not {len(sizes)}")
    x, y, z, *_ = map(int, [*sizes, 1, 1, 1])
    return x, y, z


class _Signature:
    """Sorts values into constants and arguments, as Triton's launcher does."""

    def __init__(self) -> None:
        self.constants: dict[tuple[int, ...], Any] = {}
        self.arguments: list[Argument] = []

    def add(self, value: Any, path: tuple[int, ...], parameter: Any) -> Any:
        """Returns the value's type, as Triton names it."""
        is_one = type(value) is int and value == 1 and not parameter.do_not_specialize
        is_constant = value is None or isinstance(value, triton.language.constexpr | triton.JITFunction | str)
        if parameter.is_constexpr or is_constant or is_one:
            self.constants[path] = value
            return "constexpr"
        if isinstance(value, tuple | list):
            return tuple(self.add(item, (*path, n), parameter) for n, item in enumerate(value))
        if isinstance(value, Pointer) and value.element in _ELEMENT_TYPES:
            self.arguments.append(value.argument)
            return "*" + _ELEMENT_TYPES[value.element]
        if isinstance(value, int | float):
            self.arguments.append(Argument("scalar", str(int(value) if isinstance(value, bool) else value)))
            return parameter.annotation_type or _scalar_type(value)
        raise UnsupportedError(f"the argument {parameter.name} of a Triton kernel cannot be {value!r}")


def _scalar_type(value: int | float) -> str:
    if isinstance(value, bool):
        return "u1"
    if isinstance(value, float):
        return "fp32"
    return "i32" if -(2**31) <= value < 2**31 else "i64" if value < 2**63 else "u64"
