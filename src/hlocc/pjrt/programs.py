"""Reads what JAX hands to a compile: StableHLO as bytecode, and the options as a protocol buffer."""

import io
import re
from collections.abc import Iterator
from typing import Any, NamedTuple

from jax._src.interpreters import mlir
from jax._src.lib import _jax, xla_client
from jaxlib.mlir.dialects import stablehlo

from hlocc.pjrt import ffi
from hlocc.pjrt.placement import MemoryKinds, memory_kinds

_BUILD_OPTIONS, _DEVICE_ASSIGNMENT = 3, 9  # fields of CompileOptionsProto and ExecutableBuildOptionsProto
_ALLOW_PROPAGATION = 18, 12  # of the latter too: to the parameters, and to the output
_COMPUTATION_DEVICES, _REPLICA_DEVICE_IDS = 3, 1  # of DeviceAssignmentProto and its ComputationDevice
_DEFAULT_EFFORTS = {"optimization_level": 0, "memory_fitting_level": 29}  # XLA's EFFORT_UNKNOWN and EFFORT_O2


def read_program(bytecode: bytes, with_locations: bool, vendor: str | None = None) -> tuple[str, MemoryKinds]:
    """With a `vendor`, the calls of FFI handlers for its devices are marked for the compiler."""
    with mlir.make_ir_context() as context:
        module: Any = stablehlo.deserialize_portable_artifact(context, bytecode)
        kinds = memory_kinds(module) if b"memory_kind" in bytecode else MemoryKinds()
        if vendor:
            ffi.mark_calls(module, bytecode, vendor)
        text = module.operation.get_asm(enable_debug_info=with_locations, assume_verified=True)
        return str(text), kinds


def without_shardy(bytecode: bytes) -> bytes:
    """The program with Shardy's ops as custom calls, since XLA can turn it into HLO only in that form."""
    if b"sdy" not in bytecode:
        return bytecode
    text, _ = read_program(bytecode, with_locations=False)
    computation = _jax.mlir.mlir_module_to_xla_computation(text, use_tuple_args=False, return_tuple=False)
    return bytes(_jax.mlir.hlo_to_stablehlo(computation.as_serialized_hlo_module_proto()))


def with_source_lines(message: str, bytecode: bytes) -> str:
    """Replaces each place in the program's text that an error message names by the line of the user's that made it."""
    located, _ = read_program(bytecode, with_locations=True)
    aliases = dict(re.findall(r"(?m)^(#loc\d*) = (.*)", located))
    lines = [line for line in located.split("\n") if not line.startswith("#loc")]

    def innermost(location: str) -> str:
        for file, position, alias in re.findall(r'"([^"]*)":(\d+:\d+)|(#loc\d*)', location):
            if found := innermost(aliases[alias]) if alias else f"{file}:{position}":
                return found
        return ""

    def replace(place: re.Match[str]) -> str:
        """An op's location ends its line, or the line that closes its regions."""
        rest = lines[int(place[1]) - 1 :]
        for line in rest:
            if _indentation(line) == _indentation(rest[0]) and (
                end := re.search(r" loc\((#loc\d*)\)$", line)
            ):
                return innermost(end[1]) or place[0]
        return place[0]

    return re.sub(r"<text>:(\d+)(:\d+)?", replace, message)


def _indentation(line: str) -> int:
    return len(line) - len(line.lstrip())


def read_compiler_options(options: bytes) -> dict[str, str]:
    """The user's `compiler_options` and effort levels, with values as text."""
    parsed = xla_client.CompileOptions.ParseFromString(options)
    found = {name: str(value) for name, value in parsed.env_option_overrides}
    for name, default in _DEFAULT_EFFORTS.items():
        if (level := getattr(parsed.executable_build_options, name, default)) != default:
            found[name] = str(level)
    return found


def read_propagation(options: bytes) -> tuple[bool, bool]:
    """Whether the compiler may choose shardings for parameters, and for results. JAX states all that it fixes."""
    build_options = b"".join(_field(options, _BUILD_OPTIONS))
    to_parameters, to_results = (
        any(b"".join(_field(build_options, number))) for number in _ALLOW_PROPAGATION
    )
    return to_parameters, to_results


class Assignment(NamedTuple):
    serialized: bytes
    devices: tuple[tuple[int, ...], ...]  # by replica, then by partition


def read_assignment(options: bytes) -> Assignment:
    serialized = b"".join(_field(b"".join(_field(options, _BUILD_OPTIONS)), _DEVICE_ASSIGNMENT))
    by_partition = [
        list(_varints(io.BytesIO(b"".join(_field(computation, _REPLICA_DEVICE_IDS)))))
        for computation in _field(serialized, _COMPUTATION_DEVICES)
    ]
    return Assignment(serialized, tuple(zip(*by_partition)) or ((0,),))


def _varints(stream: io.BytesIO) -> Iterator[int]:
    value = shift = 0
    while byte := stream.read(1):
        value, shift = value | (byte[0] & 127) << shift, shift + 7
        if byte[0] < 128:
            yield value
            value = shift = 0


def _field(message: bytes, number: int) -> Iterator[bytes]:
    """Each value of a length-delimited field."""
    stream = io.BytesIO(message)
    varints = _varints(stream)
    for tag in varints:
        wire_type = tag & 7
        size = {1: 8, 5: 4}.get(wire_type) or next(varints)  # of a varint, that was its value
        value = stream.read(size) if wire_type else b""
        if tag >> 3 == number:
            yield value
