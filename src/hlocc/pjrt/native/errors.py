"""PJRT_Error."""

from hlocc.native import libc
from hlocc.native.language import Words, address_of, load8
from hlocc.pjrt import protocol
from hlocc.pjrt.native.records import STATE, Error


def new_error(code: int, message: int) -> int:
    """Allocates an error with a copy of `message`, a C string."""
    size = 0
    while load8(message + size):
        size += 1
    error = Error(libc.calloc(1, Error.SIZE + size + 1))
    error.table, error.code, error.size = STATE.error_table, code, size
    libc.memcpy(error.address + Error.SIZE, message, size)
    return error.address


def read_message(error: Error, message: Words, size: Words) -> None:
    message[0], size[0] = error.address + Error.SIZE, error.size


def read_code(error: Error) -> int:
    return error.code


def discard(error: int) -> None:
    libc.free(error)


def do_nothing(_: int) -> int:
    return 0


def unimplemented(_: int) -> int:
    return new_error(protocol.UNIMPLEMENTED, address_of(b"hlocc does not have this function of PJRT"))


def error_destroy(args: protocol.Error_Destroy) -> None:
    libc.free(args.error)


def error_message(args: protocol.Error_Message) -> None:
    args.message, args.size = args.error + Error.SIZE, Error(args.error).size


def error_getcode(args: protocol.Error_GetCode) -> None:
    args.code = Error(args.error).code
