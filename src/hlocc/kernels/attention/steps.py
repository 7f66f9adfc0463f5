"""The kernel of each fused attention op, and its tiles."""

from typing import NamedTuple

from hlocc.ir import DType, Instruction, dtypes
from hlocc.kernels.attention.form import KEY, ROW, Forward, Gradient, Matrix
from hlocc.passes.context import Context
from hlocc.plan.steps import Launch, Step, StepMaker, Tensor
from hlocc.targets import Target


class Tiles(NamedTuple):
    """A program owns some rows and sweeps over the keys, or the other way round."""

    owned: int
    swept: int
    warps: int = 1
    stages: int = 1
    # Where registers are scarce: scores are summed over this much depth at a time, from fresh loads,
    chunk: int = 0
    parts: int = 1  # and this many programs share the depth of the results


class AttentionKernel(NamedTuple):
    form: Forward | Gradient
    buffers: tuple[DType, ...]  # the operands, then the results
    operands: int
    is_wide: bool  # positions need 64 bits
    tiles: Tiles

    @property
    def swept(self) -> int:
        return self.form.summed if isinstance(self.form, Gradient) else KEY

    @property
    def owned(self) -> int:
        return ROW if self.swept == KEY else KEY


def padded_depth(depth: int) -> int:
    """Triton's tiles are powers of two, and matrix instructions take at least 16."""
    return max(16, 1 << (depth - 1).bit_length())


def matrices_of(form: Forward | Gradient) -> list[Matrix]:
    """Those that are multiplied, each once."""
    if isinstance(form, Forward):
        others = [form.product.factor]
    else:
        others = [*(form.upstream or ()), *(product.factor for product in form.products)]
    return list(dict.fromkeys([form.scores.query, form.scores.key, *others]))


def choose_tiles(form: Forward | Gradient, target: Target) -> Tiles:
    scores, matrices = form.scores, matrices_of(form)
    by_keys = isinstance(form, Gradient) and form.summed == ROW
    owned, swept = (scores.keys, scores.rows) if by_keys else (scores.rows, scores.keys)
    if not target.is_gpu:
        return Tiles(128 if scores.batch * owned >= 4096 else 64, min(swept, 64))
    depth = max(padded_depth(matrix.depth) for matrix in matrices)
    itemsize = max(matrix.dtype.itemsize for matrix in matrices)
    names = {
        "tf32" if m.dtype is dtypes.F32 and target.vendor == "nvidia" else m.dtype.name for m in matrices
    }
    has_unit = names <= set(target.matrix_types) and not (scores.exact and "tf32" in names)
    tiles = _largest_tiles(form, target, depth, itemsize, has_unit)

    height, width = min(tiles.owned, padded_depth(owned)), min(tiles.swept, padded_depth(swept))
    while height > 64 and scores.batch * -(-owned // height) < target.compute_units:
        height //= 2
    warps = min(tiles.warps, 4) if has_unit and height < tiles.owned else tiles.warps
    tiles = tiles._replace(owned=height, swept=width, warps=warps)
    while _lds_bytes(form, tiles, depth * itemsize) > target.lds_bytes and tiles[:2] != (16, 16):
        if tiles.stages > 2 or (tiles.stages == 2 and tiles.swept <= 32):
            tiles = tiles._replace(stages=tiles.stages - 1)
        elif tiles.swept >= tiles.owned or tiles.swept > 32:
            tiles = tiles._replace(swept=tiles.swept // 2)
        else:
            tiles = tiles._replace(owned=tiles.owned // 2)
    return tiles


def _largest_tiles(
    form: Forward | Gradient, target: Target, depth: int, itemsize: int, has_unit: bool
) -> Tiles:
    """What fits the registers. A gradient holds twice as many matrices."""
    head_bytes, is_gradient = depth * itemsize, isinstance(form, Gradient)
    summed = depth * (len(form.products) if isinstance(form, Gradient) else 1)
    parts = max(padded_depth(summed) // 128, 1)
    if not has_unit and target.vendor == "nvidia" and depth <= 128:
        return Tiles(64, 64, 4, 1, chunk=16) if depth <= 64 else Tiles(32, 32, 4, 1, chunk=16, parts=parts)
    if not has_unit:
        return Tiles(32, 16, 8, 1, chunk=16, parts=parts)
    if target.vendor == "nvidia":
        if head_bytes > 256:
            return Tiles(32, 32, 4, 2) if is_gradient else Tiles(64, 32, 4, 2)
        if head_bytes <= 128:
            return Tiles(64, 64, 4, 3)
        return Tiles(64, 64, 4, 2) if is_gradient else Tiles(128, 64, 8, 3)
    held = head_bytes * (2 if is_gradient else 1)
    if target.matrix_unit == "mfma":
        return Tiles(128, 64, 4, 1) if held <= 128 else Tiles(64, 32 if held <= 512 else 16, 4, 1)
    if held <= 128:
        return Tiles(64, 32, 4, 1)
    return Tiles(64, 32 if summed <= 64 or not is_gradient else 16, 4, 1, chunk=32, parts=parts)


def _lds_bytes(form: Forward | Gradient, tiles: Tiles, head_bytes: int) -> int:
    """An upper estimate: the owned matrices, each stage's swept ones and masks, and a tile of weights."""
    steps = form.scores.steps
    masks = sum(s.dtype.itemsize for s in steps if s.op == "load" and {ROW, KEY} <= s.attr[1].variables)
    owned = tiles.owned * head_bytes * (2 if isinstance(form, Gradient) else 1)
    swept = tiles.swept * (head_bytes * max(len(matrices_of(form)) - 1, 2) + tiles.owned * masks)
    return owned + tiles.stages * swept + 4 * tiles.owned * tiles.swept


def _steps(inst: Instruction, operands: list[Tensor], results: list[Tensor], context: Context) -> list[Step]:
    form, values = inst.attrs["form"], [*operands, *results]
    kernel = AttentionKernel(
        form,
        tuple(value.shape.dtype for value in values),
        len(operands),
        any(value.shape.size >= 2**30 for value in values),
        choose_tiles(form, context.target),
    )
    return [Step(Launch(kernel), operands, results, [inst])]


STEP_MAKERS: dict[str, StepMaker] = {"attention": _steps, "attention-gradient": _steps}
