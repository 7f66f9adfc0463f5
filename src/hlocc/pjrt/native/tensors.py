"""The ends of an exported DLPack tensor, which any thread may reach at any time."""
# mypy: disable-error-code="empty-body"

from hlocc.native import libc
from hlocc.native.language import WORD, CInt, Struct, address_of, extern
from hlocc.pjrt.native import buffers
from hlocc.pjrt.native.records import Buffer


class ManagedTensor(Struct):
    """DLManagedTensor. Some words pack two or more of its fields."""

    data: int
    device_type_and_id: int
    rank_and_type: int
    shape: int
    strides: int
    byte_offset: int
    context: int
    deleter: int


@extern
def PyCapsule_New(pointer: int, name: int, destructor: int) -> int: ...


@extern
def PyCapsule_IsValid(capsule: int, name: int) -> CInt: ...


@extern
def PyCapsule_GetPointer(capsule: int, name: int) -> int: ...


def new_capsule(buffer: Buffer, device_type_and_id: int, rank_and_type: int) -> int:
    """Wraps a buffer in a DLPack capsule. Takes over a hold on the buffer. The caller has the GIL."""
    tensor = ManagedTensor(libc.calloc(1, ManagedTensor.SIZE + WORD))
    tensor.data, tensor.shape, tensor.context = buffer.data, buffer.address + Buffer.SIZE, buffer.address
    tensor.device_type_and_id, tensor.rank_and_type = device_type_and_id, rank_and_type
    tensor.deleter = address_of(_delete)
    return PyCapsule_New(tensor.address, address_of(b"dltensor"), address_of(_drop_capsule))


def _delete(tensor: ManagedTensor) -> None:
    buffers.let_go(Buffer(tensor.context))
    libc.free(tensor.address)


def _drop_capsule(capsule: int) -> None:
    if PyCapsule_IsValid(capsule, address_of(b"dltensor")):  # a consumer renames it
        _delete(ManagedTensor(PyCapsule_GetPointer(capsule, address_of(b"dltensor"))))
