"""MIOpen's convolutions, in its immediate mode, which names an algorithm by a lasting number."""

from collections.abc import Sequence
from ctypes import Structure, byref, c_float, c_int, c_size_t, c_uint64, c_void_p

from hlocc.errors import DeviceError
from hlocc.ir import dtypes
from hlocc.ir.convolution import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, Convolution
from hlocc.runtime import rocm
from hlocc.runtime.libraries import convolution_api as api

_TYPES = {dtypes.F16: 0, dtypes.F32: 1, dtypes.BF16: 5}
_NAMES = {FORWARD: "Forward", INPUT_GRADIENT: "BackwardData", FILTER_GRADIENT: "BackwardWeights"}
_CONVOLUTION_MODE, _PEDANTIC_MATH = 0, 1
_DETERMINISTIC_ATTRIBUTE, _MATH_TYPE_ATTRIBUTE = 1, 3
_FIRST_VERSION_WITH_TF32 = (3, 5)
_MAX_SOLUTIONS = 32


class _Solution(Structure):
    _fields_ = (("time", c_float), ("workspace_size", c_size_t), ("number", c_uint64), ("algorithm", c_int))


class Miopen(api.Library):
    title, prefix, files = rocm.MIOPEN, "miopen", ("libMIOpen.so.1", "libMIOpen.so")
    last_resorts = rocm.NAIVE_MIOPEN_SOLUTIONS

    def version(self) -> str:
        return ".".join(map(str, self.version_numbers()))

    def version_numbers(self) -> tuple[int, ...]:
        parts = c_size_t(), c_size_t(), c_size_t()
        self.call("GetVersion", *map(byref, parts))
        return tuple(part.value for part in parts)

    def problem(self, c: Convolution, deterministic: bool) -> api.Problem:
        if c.dtype not in _TYPES:
            raise DeviceError(f"MIOpen has no convolution of type {c.dtype}")
        return _Problem(self, c, deterministic)


class _Problem(api.Problem):
    def __init__(self, library: Miopen, c: Convolution, deterministic: bool) -> None:
        self._library, self._name = library, "Convolution" + _NAMES[c.kind]
        arrays = [library.create("TensorDescriptor") for _ in range(3)]
        for array, dims in zip(arrays, api.stored_dims(c)):
            library.call("SetTensorDescriptor", array, _TYPES[c.dtype], len(dims), *api.channels_second(dims))
        # MIOpen takes the input last of the two operands.
        self._order = (0, 1, 2) if c.kind == INPUT_GRADIENT else (1, 0, 2)
        self._arrays = first, second, result = [
            arrays[api.ROLES[c.kind][position]] for position in self._order
        ]
        self._window = library.create("ConvolutionDescriptor")
        library.call("InitConvolutionNdDescriptor", self._window, *api.window_of(c), _CONVOLUTION_MODE)
        library.call("SetConvolutionGroupCount", self._window, c.groups)
        if deterministic:
            library.call("SetConvolutionAttribute", self._window, _DETERMINISTIC_ATTRIBUTE, 1)
        if c.exact and c.dtype is dtypes.F32 and library.version_numbers() >= _FIRST_VERSION_WITH_TF32:
            # A build that refuses the attribute has no TF32 either.
            library.status("SetConvolutionAttribute", self._window, _MATH_TYPE_ATTRIBUTE, _PEDANTIC_MATH)
        self._problem = library.handle, first, second, self._window, result

    def offers(self) -> list[api.Offer]:
        library, solutions, count, size = (
            self._library,
            (_Solution * _MAX_SOLUTIONS)(),
            c_size_t(),
            c_size_t(),
        )
        library.call(
            f"{self._name}GetSolution", *self._problem, c_size_t(_MAX_SOLUTIONS), byref(count), solutions
        )
        query = f"{self._name}GetSolutionWorkspaceSize"
        return [
            api.Offer(solution.number, size.value)
            for solution in solutions[: count.value]
            if not library.status(query, *self._problem, c_uint64(solution.number), byref(size))
        ]

    def prepare(self, number: int) -> None:
        self._library.call(f"{self._name}CompileSolution", *self._problem, c_uint64(number))

    def launch(self, number: int, arrays: Sequence[c_void_p], scratch: c_void_p, scratch_bytes: int) -> None:
        first, second, result = zip(self._arrays, (arrays[position] for position in self._order))
        self._library.call(
            f"{self._name}Immediate",
            *(self._library.handle, *first, *second, self._window, *result),
            *(scratch, c_size_t(scratch_bytes), c_uint64(number)),
        )
