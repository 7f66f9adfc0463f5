"""What a Triton kernel does differently for AMD's chips. On others, each function gives the plain form."""

from hlocc.dsl.triton.formats import element_type
from hlocc.dsl.triton.template import Code
from hlocc.ir import DType
from hlocc.ir.dtypes import BF16
from hlocc.targets import Target

MAX_BUFFER_BYTES = 2**31 - 1
_MIN_PACKED_DEPTH, _MAX_PACKED_SUMS = 32, 1 << 15
_SIGN_AND_EXPONENT = -(1 << 23)  # of an f32, as a mask in an s32
_HALF_BF16_ULP = 2.0**-8


def fits_buffers(target: Target, largest_bytes: int) -> bool:
    """Whether buffer loads can reach all of each array. Their 32-bit offsets save registers, and masks are free."""
    return target.vendor == "amd" and largest_bytes <= MAX_BUFFER_BYTES


def gemm_options(target: Target, dtype: DType, *, sums: int, depth: int) -> dict[str, int]:
    """Triton's options for a block that holds so many sums, and takes `depth` of K at a step.

    AMD's own kernels use the 16x16 MFMA. `kpack` feeds two of them from one read of LDS, at a cost in registers.
    CDNA 4's take that much as they are.
    """
    if target.matrix_unit != "mfma" or dtype.itemsize != 2:
        return {}
    packs = target.family != "cdna4" and depth >= _MIN_PACKED_DEPTH and sums <= _MAX_PACKED_SUMS
    return {"matrix_instr_nonkdim": 16, "kpack": 2 if packs else 1}


def program_id(code: Code, dies: int, programs: str) -> str:
    """This program's number, in an order in which neighbours share an L2 cache.

    The chip deals consecutive programs to its dies (XCDs) in turn. Here each die gets one run of numbers.
    """
    if dies == 1:
        return "tl.program_id(0)"
    die, count = code.let(f"tl.program_id(0) % {dies}"), code.let(programs)
    first = f"{die} * ({count} // {dies}) + tl.minimum({die}, {count} % {dies})"
    return code.let(f"{first} + tl.program_id(0) // {dies}")


def quotient(code: Code, dividend: str, divisor: str) -> str:
    """A quotient within two units in the last place, for a divisor that is neither subnormal nor finite above 2^126.

    On AMD's chips `/` rounds exactly, which takes eleven instructions in place of two.
    """
    if code.target.vendor != "amd":
        return f"{dividend} / {divisor}"
    x, y = (code.let(f"tl.cast({value}, tl.float32)") for value in (dividend, divisor))
    return f"libdevice.fast_dividef({x}, {y})"


def dot_operand(code: Code, tile: str, dtype: DType) -> str:
    """An f32 tile in the type of a product, for a value that nothing else reads.

    A chip that cannot convert to bf16 adds half a unit in the last place and truncates, at a third of the cost of
    rounding ties to even. The addition is in floating point, so a NaN stays one.
    """
    if dtype is not BF16 or code.target.converts_to_bf16:
        return f"{tile}.to({element_type(dtype)})"
    value = code.let(f"{tile}.to(tl.float32)")
    power = f"({value}.to(tl.int32, bitcast=True) & {_SIGN_AND_EXPONENT}).to(tl.float32, bitcast=True)"
    return f"tl.fma({power}, {_HALF_BF16_ULP}, {value}).to(tl.bfloat16, fp_downcast_rounding='rtz')"


def store_tile(code: Code, pointers: str, tile: str, mask: str) -> None:
    """Stores the result of a product.

    On RDNA 3 a lane holds every other element of a row, and Triton would store each by itself. A third axis hides
    the product from it, so that the tile goes through LDS and is stored in vectors.
    """
    if code.target.family == "rdna3":
        pointers, tile = (f"({each})[None, :, :]" for each in (pointers, tile))
    code.add(f"tl.store({pointers}, {tile}, {mask})")
