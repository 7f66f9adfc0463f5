"""The handler of a convolution step, for cuDNN and MIOpen alike.

A configuration is `Convolution.configuration`. Its scratch size was planned with the program's other buffers, and
is the only one that this module ever passes on.
"""

import functools
import itertools
import json
import threading
from collections.abc import Iterator, Sequence
from ctypes import c_void_p
from typing import Any

import numpy as np

from hlocc.errors import DeviceError, OutOfMemoryError
from hlocc.ir import Shape, dtypes
from hlocc.ir.convolution import Algorithm, Axis, Convolution
from hlocc.runtime import autotune, rocm
from hlocc.runtime.device import Array, Device
from hlocc.runtime.libraries import Run
from hlocc.runtime.libraries import convolution_api as api
from hlocc.runtime.libraries.cudnn import Cudnn
from hlocc.runtime.libraries.miopen import Miopen
from hlocc.runtime.libraries.self_check import is_trusted

_TIMED_ALGORITHMS = 6
_CHECK_SCRATCH_BYTES = 64 << 20
_TOLERANCE = 0.01  # Winograd and FFT algorithms are not exact, even on exact operands


class _Convolutions:
    """One device's library, and what it has said so far."""

    def __init__(self, device: Device) -> None:
        self.device = device
        self.library: api.Library = (Miopen if device.vendor == "amd" else Cudnn)(device.vendor)
        self._problems: dict[tuple[Convolution, bool], tuple[api.Problem, list[api.Offer]]] = {}
        self._lock = threading.RLock()  # the stream is part of the handle

    def fitting(self, c: Convolution, limit: Algorithm) -> list[api.Offer]:
        with self._lock:
            key = c, limit.deterministic
            if key not in self._problems:
                problem = self.library.problem(*key)
                offers = sorted(problem.offers(), key=lambda offer: offer.number in self.library.last_resorts)
                self._problems[key] = problem, offers
        return [offer for offer in self._problems[key][1] if offer.scratch_bytes <= limit.scratch_bytes]

    def runner(self, c: Convolution, algorithm: Algorithm) -> Run:
        """The function that runs a convolution.

        If this version of the library lacks the planned algorithm, or wants more scratch for it, another
        serves.
        """
        numbers = [offer.number for offer in self.fitting(c, algorithm)]
        if not numbers:
            raise DeviceError(
                f"{self.library.title} has no algorithm for this {c.kind} convolution "
                f"within its {algorithm.scratch_bytes} bytes of scratch"
            )
        number = algorithm.number if algorithm.number in numbers else numbers[0]
        problem = self._problems[c, algorithm.deterministic][0]
        problem.prepare(number)

        def run(pointers: Sequence[int], stream: int) -> None:
            scratch = c_void_p(pointers[3] if algorithm.scratch_bytes else None)
            with self._lock:
                self.library.call("SetStream", self.library.handle, c_void_p(stream))
                problem.launch(number, [c_void_p(p) for p in pointers[:3]], scratch, algorithm.scratch_bytes)

        return run

    def choose(self, c: Convolution, limit: Algorithm, tune: bool) -> api.Offer | None:
        offers = [
            offer
            for offer in self.fitting(c, limit)
            if offer.number not in self.library.last_resorts and self._can_have(offer.scratch_bytes)
        ]
        if not tune or len(offers) < 2:
            return offers[0] if offers else None
        key = f"{self.library.title} {self.library.version()} {json.dumps(c.configuration(limit))} {offers}"
        algorithms = [Algorithm(*offer, limit.deterministic) for offer in offers[:_TIMED_ALGORITHMS]]
        candidates = self._candidates(c, algorithms)
        return offers[autotune.fastest(f"a {c.kind} convolution", key, candidates, self.device, _TOLERANCE)]

    def _can_have(self, size: int) -> bool:
        try:
            self.device.empty(size)
        except OutOfMemoryError:
            return False
        return True

    def _candidates(self, c: Convolution, algorithms: list[Algorithm]) -> Iterator[autotune.Candidate]:
        """Each algorithm, ready to run on `_operands`."""
        arrays = [self.device.put(x) for x in _operands(c)]

        def launch(run: Run, scratch: Array) -> list[Array]:
            run([array.address for array in (*arrays, scratch)], self.device.stream)
            return arrays[-1:]

        for algorithm in algorithms:
            yield functools.partial(
                launch, self.runner(c, algorithm), self.device.empty(algorithm.scratch_bytes)
            )

    @functools.cached_property
    def is_trusted(self) -> bool:
        return is_trusted(self.library.title, self.library.version(), self._trials(), self.device)

    def _trials(self) -> Iterator[tuple[str, bool]]:
        axes = Axis(7, 3, 4, stride=2, pad=1), Axis(8, 2, 6, dilation=2)
        limit = Algorithm(None, _CHECK_SCRATCH_BYTES, deterministic=False)
        for kind, dtype in zip(api.ROLES, (dtypes.BF16, dtypes.F32, dtypes.F16)):
            c = Convolution(kind, dtype, 2, 1, 8, 16, axes, exact=True)
            if offers := [offer for offer in self.fitting(c, limit) if self._can_have(offer.scratch_bytes)]:
                [run] = self._candidates(c, [Algorithm(*offers[0], deterministic=False)])
                is_right = autotune.agree(np.asarray(run()[0]), _known_result(c, _operands(c)), _TOLERANCE)
                yield f"{dtype} {kind} convolution", is_right


def _operands(c: Convolution) -> list[np.ndarray]:
    """The two operands, and an array for the result."""
    dims = api.stored_dims(c)
    return list(autotune.exact_operands(Shape(c.dtype, tuple(dims[role])) for role in api.ROLES[c.kind]))


def _known_result(c: Convolution, operands: list[np.ndarray]) -> np.ndarray:
    """The result of a small convolution with two spatial axes and one group, by NumPy."""
    meets = [np.zeros((axis.inputs, axis.taps, axis.outputs)) for axis in c.axes]
    for table, axis in zip(meets, c.axes):
        for source, tap, output in itertools.product(*map(range, table.shape)):
            table[source, tap, output] = source == output * axis.stride + tap * axis.dilation - axis.pad
    first, second, result = (("nhwc", "frsc", "npqf")[role] for role in api.ROLES[c.kind])
    factors = (x.astype(float) for x in operands[:2])
    order = "greedy", 1 << 20  # by default NumPy allows no intermediate this large, and loops over all axes
    return np.asarray(np.einsum(f"{first},{second},hrp,wsq->{result}", *factors, *meets, optimize=order))


def _convolutions(device: Device) -> _Convolutions:
    return device.shared(__name__, lambda: _Convolutions(device))


def load(device: Device) -> bool:
    """Returns whether the library passed its check."""
    return _convolutions(device).is_trusted


def _read(config: dict[str, Any]) -> tuple[Convolution, Algorithm]:
    c = Convolution(*(config[field] for field in Convolution._fields))
    axes = tuple(Axis(*axis) for axis in config["axes"])
    return c._replace(dtype=dtypes.by_name(config["dtype"]), axes=axes), Algorithm(*config["algorithm"])


def describe(config: dict[str, Any]) -> rocm.Call:
    return rocm.Call(rocm.MIOPEN, config["dtype"])


def prepare(config: dict[str, Any], device: Device) -> Run:
    try:
        if not _convolutions(device).is_trusted:
            raise DeviceError("the convolution library gives wrong results on this machine")
        return _convolutions(device).runner(*_read(config))
    except OutOfMemoryError:
        raise
    except DeviceError as error:
        raise DeviceError(f"{error}; compile with libraries=False to use generated kernels") from None


def answer(question: dict[str, Any], device: Device) -> dict[str, Any]:
    """Chooses an algorithm whose scratch is within the question's size."""
    try:
        convolutions = _convolutions(device)
        offer = (
            convolutions.choose(*_read(question), question["autotune"]) if convolutions.is_trusted else None
        )
    except DeviceError:
        offer = None
    if offer is None:
        return {"supported": False}
    return {"supported": True, "algorithm": offer.number, "scratch_bytes": offer.scratch_bytes}
