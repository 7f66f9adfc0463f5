"""The methods that can run a `matmul`, each with its settings."""

from dataclasses import asdict, dataclass
from typing import Any

from hlocc.intmath import ceil_div


@dataclass(frozen=True, kw_only=True)
class Method:
    split_k: int = 1  # parts of K, each summed into its own copy of the result


@dataclass(frozen=True, kw_only=True)
class Tiling(Method):
    """A GPU's block of `warps` warps (waves) computes `rows` x `columns` of the result, `depth` of K at a step."""

    rows: int
    columns: int
    depth: int
    warps: int

    def k_per_split(self, k: int) -> int:
        return ceil_div(k, self.depth * self.split_k) * self.depth


@dataclass(frozen=True, kw_only=True)
class MatrixUnit(Tiling):
    """A Triton kernel for MFMA, WMMA or tensor cores."""

    stages: int
    copies_in_bulk: bool = False  # the bulk copy engine loads the operands
    # It also loads the epilogue's matrices and stores the results, all of 16 bits.
    finishes_in_bulk: bool = False
    is_persistent: bool = False  # one block stays on each compute unit, and takes every so many tiles
    finished_columns: int = 0  # if not 0, the epilogue takes so many at a time
    registers: int = 0  # if not 0, NVIDIA's assembler gives a thread no more, so that another block fits


class Simt(Tiling):
    """A GEMM by plain multiply-adds, for types and chips without a matrix unit."""


@dataclass(frozen=True, kw_only=True)
class Gemv(Tiling):
    """A few rows times one or more large matrices."""

    thread_columns: int


class CpuGemmPlan(Method):
    """The CPU's packed GEMM."""


class CpuGemvPlan(Method):
    """The CPU's kernel for too few rows to repay packing."""


@dataclass(frozen=True)
class BlasArgument:
    argument: int  # its number among the call's reads and writes


@dataclass(frozen=True)
class BlasMatrix(BlasArgument):
    type: str
    transposed: bool
    pitch: int
    batch_stride: int
    offset_bytes: int


@dataclass(frozen=True, kw_only=True)
class BlasLt(Method):
    """`d = activation(alpha * a b + beta * c + bias)` by cuBLASLt or hipBLASLt, which are column-major."""

    m: int
    n: int
    k: int
    batches: int
    a: BlasMatrix
    b: BlasMatrix
    c: BlasMatrix | None
    d: BlasMatrix
    bias: BlasArgument | None
    alpha: float
    beta: float
    activation: str | None
    tf32: bool
    workspace_bytes: int

    def config(self) -> dict[str, Any]:
        """What the runtime's handler takes. It sees the parts of split-K as a batch."""
        return {key: value for key, value in asdict(self).items() if key != "split_k"}


LIBRARY = "blas_lt"
Plan = MatrixUnit | Simt | Gemv | CpuGemmPlan | CpuGemvPlan | BlasLt
