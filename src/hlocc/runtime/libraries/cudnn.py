"""cuDNN's convolutions."""

from collections.abc import Sequence
from ctypes import Structure, byref, c_double, c_float, c_int, c_size_t, c_void_p

from hlocc.ir import dtypes
from hlocc.ir.convolution import FILTER_GRADIENT, FORWARD, INPUT_GRADIENT, Convolution
from hlocc.runtime.libraries import convolution_api as api

_TYPES = {dtypes.F32: 0, dtypes.F64: 1, dtypes.F16: 2, dtypes.BF16: 9}
_NAMES = {FORWARD: "Forward", INPUT_GRADIENT: "BackwardData", FILTER_GRADIENT: "BackwardFilter"}
_NHWC, _CROSS_CORRELATION = 1, 1
_TENSOR_OP_MATH, _FMA_MATH = 1, 3
_MAX_ALGORITHMS = 16
# The others transform the problem (FFT, Winograd), which loses digits.
_DIRECT_ALGORITHMS = {FORWARD: (0, 1, 2), INPUT_GRADIENT: (0, 1), FILTER_GRADIENT: (0, 1, 3)}


class _Estimate(Structure):
    _fields_ = (
        ("algorithm", c_int),
        ("status", c_int),
        ("time", c_float),
        ("memory", c_size_t),
        ("is_deterministic", c_int),
        ("math_type", c_int),
        ("reserved", c_int * 3),
    )


class Cudnn(api.Library):
    title, prefix, files = "cuDNN", "cudnn", ("libcudnn.so.9", "libcudnn.so.8")

    def version(self) -> str:
        return str(self.status("GetVersion"))

    def problem(self, c: Convolution, deterministic: bool) -> api.Problem:
        return _Problem(self, c, deterministic)


class _Problem(api.Problem):
    def __init__(self, library: Cudnn, c: Convolution, deterministic: bool) -> None:
        self._library, self._kind, self._deterministic = library, c.kind, deterministic
        arrays = []
        for role, dims in enumerate(api.stored_dims(c)):
            sizes, strides = api.channels_second(dims)
            arrays.append(library.create("FilterDescriptor" if role == 1 else "TensorDescriptor"))
            if role == 1:
                library.call("SetFilterNdDescriptor", arrays[-1], _TYPES[c.dtype], _NHWC, len(dims), sizes)
            else:
                library.call("SetTensorNdDescriptor", arrays[-1], _TYPES[c.dtype], len(dims), sizes, strides)
        # cuDNN takes an input gradient's filter before the output's gradient.
        self._order = (1, 0, 2) if c.kind == INPUT_GRADIENT else (0, 1, 2)
        self._arrays = [arrays[api.ROLES[c.kind][position]] for position in self._order]
        self._window, is_double = library.create("ConvolutionDescriptor"), c.dtype is dtypes.F64
        library.call(
            "SetConvolutionNdDescriptor", self._window, *api.window_of(c), _CROSS_CORRELATION, int(is_double)
        )
        library.call("SetConvolutionGroupCount", self._window, c.groups)
        self._math = _FMA_MATH if c.exact and c.dtype is dtypes.F32 else _TENSOR_OP_MATH
        library.call("SetConvolutionMathType", self._window, self._math)
        self._one, self._zero = ((c_double if is_double else c_float)(value) for value in (1, 0))

    def offers(self) -> list[api.Offer]:
        library, name, (first, second, result) = self._library, _NAMES[self._kind], self._arrays
        problem = library.handle, first, second, self._window, result
        estimates, count, size = (_Estimate * _MAX_ALGORITHMS)(), c_int(), c_size_t()
        library.call(f"GetConvolution{name}Algorithm_v7", *problem, _MAX_ALGORITHMS, byref(count), estimates)
        library.call("SetConvolutionMathType", self._window, self._math)
        numbers = dict.fromkeys(
            estimate.algorithm
            for estimate in estimates[: count.value]
            if not estimate.status and (estimate.is_deterministic or not self._deterministic)
        )
        return [
            api.Offer(number, size.value)
            for number in numbers
            if number in _DIRECT_ALGORITHMS[self._kind]
            and not library.status(f"GetConvolution{name}WorkspaceSize", *problem, number, byref(size))
        ]

    def launch(self, number: int, arrays: Sequence[c_void_p], scratch: c_void_p, scratch_bytes: int) -> None:
        first, second, result = zip(self._arrays, (arrays[position] for position in self._order))
        self._library.call(
            f"Convolution{_NAMES[self._kind]}",
            *(self._library.handle, byref(self._one), *first, *second, self._window, number),
            *(scratch, c_size_t(scratch_bytes), byref(self._zero), *result),
        )
