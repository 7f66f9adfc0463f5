"""Has JAX print its binary formats as text. As a script, it does so from standard input to standard output."""

import sys
from typing import Any


def _bytecode(data: bytes) -> str:
    from jax.interpreters import mlir
    from jaxlib.mlir import ir
    from jaxlib.mlir.dialects import stablehlo

    with mlir.make_ir_context() as context:
        is_portable = b"vhlo" in data
        module = (
            stablehlo.deserialize_portable_artifact(context, data) if is_portable else ir.Module.parse(data)
        )
        return str(module.operation.get_asm(enable_debug_info=True))


def _export(data: bytes) -> str:
    from jax import export

    return export.deserialize(bytearray(data)).mlir_module()


def _first_field(message: bytes) -> bytes:
    """Returns the bytes of field 1, which is the module of an HloProto and the HloProto of an HloSnapshot."""
    length = 0
    for place, byte in enumerate(message[1:11]):
        length |= (byte & 0x7F) << 7 * place
        if byte < 0x80:
            return message[place + 2 : place + 2 + length]
    return b""


def _hlo_classes() -> Any:
    from jaxlib import xla_client

    return getattr(xla_client, "hlo", xla_client._xla)  # newer releases keep them apart


def whole_text(module: Any) -> str:
    options = _hlo_classes().HloPrintOptions()
    options.print_large_constants = True
    return module.to_string(options)


def _proto(data: bytes) -> str:
    for _ in range(2):
        inner = _first_field(data)
        if inner.startswith(b"\n"):  # a module's own first field is its name
            data = inner
    return whole_text(_hlo_classes().HloModule.from_serialized_hlo_module_proto(data))


if __name__ == "__main__":
    text = {"bytecode": _bytecode, "export": _export, "proto": _proto}[sys.argv[1]](sys.stdin.buffer.read())
    sys.stdout.buffer.write(text.encode())
