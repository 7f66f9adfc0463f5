"""Convolution as an implicit GEMM, in Triton.

The left factor has a row for each output pixel and a column for each input of a patch, and is gathered from the
image tile by tile. A forward convolution sums over its columns, and a filter's gradient over its rows. Sizes are
arguments, so that a network needs only a few variants.
"""

from dataclasses import dataclass
from functools import partial
from math import prod
from typing import NamedTuple

from hlocc.dsl import TritonSource
from hlocc.dsl.triton import (
    Code,
    Hook,
    Template,
    amd,
    apply_function,
    element_type,
    from_storage,
    pointer_type,
    rounded,
)
from hlocc.intmath import ceil_div, log2, next_power_of_two
from hlocc.ir import DType
from hlocc.ir.convolution import FORWARD, Convolution
from hlocc.ir.dtypes import F16, F32
from hlocc.ir.shape import row_major_strides
from hlocc.kernels.convolution.op import MAX_NARROW_SIZE, ImplicitGemmPlan
from hlocc.kernels.precision import TF32_UNBIASING, dot_precision, uses_tf32
from hlocc.loops.scalar import Function
from hlocc.plan.spec import TritonKernel
from hlocc.targets import Target

FEATURE_VECTOR = 8  # features are padded to a multiple of it

Sizes = int | tuple["Sizes", ...]

# Channels and features are counted in vectors, from which Triton learns that they lie together and are aligned.
_KERNEL = Template("""
    program = $program_id()
    program, column_block = program // column_blocks, program % column_blocks
    program, row_block = program // row_blocks, program % row_blocks
    split, group = program // groups, program % groups
    feature = column_block * $COLUMNS + tl.arange(0, $COLUMNS)
    is_feature = (feature // $FEATURE_VECTOR < feature_vectors)[None, :]
    column = (group * feature_vectors * $FEATURE_VECTOR + feature)[None, :]
    pitch = groups * feature_vectors * $FEATURE_VECTOR
    $locate_rows(row_block)
    total = tl.zeros([$ROWS, $COLUMNS], tl.float32)
    share = (steps + splits - 1) // splits
    for step in range(split * share, tl.minimum((split + 1) * share, steps)):
        $locate_terms(step)
        inside = is_pixel & is_patch
        for axis in tl.static_range($RANK):
            inside &= (corner[axis] + reach[axis]).to(tl.uint32) < inputs[axis].to(tl.uint32)
        left = tl.load(input + (pixel_offset + patch_offset), inside, 0.0)
        term = step * $DEPTH + tl.arange(0, $DEPTH)[:, None]
        right = tl.load(other + (term.to($INDEX) * pitch + column), (term < terms) & is_feature, 0.0)
        if $IS_TF32:
            left, right = left * $TF32_UNBIASING, right * $TF32_UNBIASING
        total = tl.dot(left if $IS_FORWARD else tl.trans(left), right, total, input_precision="$PRECISION")
    row = row_block * $ROWS + tl.arange(0, $ROWS)[:, None]
    offset = (split * rows + row).to($INDEX) * pitch + column
    mask = (row < rows) & is_feature
    address, value = result + offset, $finished(total).to($RESULT)
    $store(address, value, mask)
""")

# The corner of each pixel's patch, for one block of pixels.
_PIXELS = Template("""
    pixel = $block * $SIZE + tl.arange(0, $SIZE)[:, None]
    image, corner, start = pixel, (), 0
    for pixel_axis in tl.static_range($RANK - 1, -1, -1):
        image, output = $divmod(image, outputs[pixel_axis])
        corner = (output * strides[pixel_axis] - pads[pixel_axis],) + corner
        start += corner[0] * pitches[pixel_axis]
    pixel_offset = (image * image_pitch + start).to($INDEX) * (groups * channel_vectors[0]) * $CHANNEL_VECTOR
    is_pixel = pixel < pixels
""")

# How far each input of a patch reaches from the corner, for one block of inputs.
_PATCH = Template("""
    patch = $block * $SIZE + tl.arange(0, $SIZE)[None, :]
    vector = patch // $CHANNEL_VECTOR
    is_patch = vector < patch_vectors
    rest, channel = $divmod(vector, channel_vectors)
    reach, shift = (), tl.zeros_like(patch)
    for patch_axis in tl.static_range($RANK - 1, -1, -1):
        rest, tap = $divmod(rest, taps[patch_axis])
        reach = (tap * dilations[patch_axis],) + reach
        shift += reach[0] * pitches[patch_axis]
    vector_offset = (shift.to($INDEX) * groups + group) * channel_vectors[0] + channel
    patch_offset = vector_offset * $CHANNEL_VECTOR + patch % $CHANNEL_VECTOR
""")


class Extra(NamedTuple):
    """An array that the epilogue reads."""

    dtype: DType
    is_whole: bool  # else it has one element for each feature


@dataclass(frozen=True)
class ImplicitGemm(TritonKernel):
    convolution: Convolution
    plan: ImplicitGemmPlan
    result_type: DType
    epilogue: Function | None = None
    extras: tuple[Extra, ...] = ()

    def emit(self, name: str, target: Target) -> TritonSource:
        c, plan, code = self.convolution, self.plan, Code(target)
        is_forward, channel_vector = c.kind == FORWARD, min(c.channels, 16 // c.dtype.itemsize)
        row_blocks = ceil_div(c.rows_and_terms[0], plan.rows)
        column_blocks = ceil_div(c.features, plan.columns)
        sizes = {"row_blocks": row_blocks, "column_blocks": column_blocks, **self._sizes(channel_vector)}
        scalars: dict[str, int] = {}
        for variable, value in sizes.items():
            code.add(f"{variable} = {_passed(value, scalars)}")

        def locate(template: Template, size: int, block: str) -> None:
            template.expand(code, hooks | {"block": block, "SIZE": size})

        largest = max(map(prod, (c.input_dims, c.output_dims, (plan.splits, *c.filter_dims))))
        hooks: dict[str, Hook] = {
            "ROWS": plan.rows,
            "COLUMNS": plan.columns,
            "DEPTH": plan.depth,
            "RANK": len(c.axes),
            "CHANNEL_VECTOR": channel_vector,
            "FEATURE_VECTOR": FEATURE_VECTOR,
            "IS_FORWARD": is_forward,
            "INDEX": "tl.int32" if largest < MAX_NARROW_SIZE else "tl.int64",
            "PRECISION": dot_precision(target, c.exact),
            "IS_TF32": uses_tf32(target, c.dtype, c.exact),
            "TF32_UNBIASING": TF32_UNBIASING,
            "RESULT": element_type(self.result_type),
            "locate_rows": partial(locate, _PIXELS if is_forward else _PATCH, plan.rows),
            "locate_terms": partial(locate, _PATCH if is_forward else _PIXELS, plan.depth),
            "program_id": partial(
                amd.program_id, code, target.dies, "row_blocks * column_blocks * groups * splits"
            ),
            "store": partial(amd.store_tile, code),
            "finished": partial(self._finished, code),
            "divmod": partial(_divmod, code),
        }
        _KERNEL.expand(code, hooks)
        symbol = "convolution" if is_forward else "convolution_filter_gradient"
        extras = [f"extra{number}" for number in range(len(self.extras))]
        function = code.kernel(symbol, ["input", "other", *extras, "result", *scalars])
        types = (c.dtype, c.dtype, *(extra.dtype for extra in self.extras), self.result_type)
        pointers = tuple(map(pointer_type, types))
        grid = (row_blocks * column_blocks * c.groups * plan.splits, 1, 1)
        source = TritonSource(function, pointers, tuple(scalars.values()), {}, grid, plan.warps, plan.stages)
        options = amd.gemm_options(target, c.dtype, sums=plan.rows * plan.columns, depth=plan.depth)
        if self.epilogue:  # it names its FMAs
            options["enable_fp_fusion"] = False
        uses_buffers = amd.fits_buffers(target, largest * plan.splits * F32.itemsize)
        return source._replace(
            backend_options=tuple(options.items()), uses_buffers=uses_buffers, is_plain=True
        )

    def _finished(self, code: Code, total: str) -> str:
        if not self.epilogue:
            return total
        dtype = self.epilogue.nodes[0].dtype
        args = [rounded(code, total, dtype) if dtype is F16 else total]
        for number, extra in enumerate(self.extras):
            place = "offset, mask" if extra.is_whole else "column, is_feature"
            args.append(from_storage(code, f"tl.load(extra{number} + {place})", extra.dtype))
        [value] = apply_function(code, self.epilogue, args)
        return value

    def _sizes(self, channel_vector: int) -> dict[str, Sizes]:
        c, (rows, terms) = self.convolution, self.convolution.rows_and_terms
        image_pitch, *pitches = row_major_strides(c.input_dims[:-1])
        return {
            "rows": rows,
            "terms": terms,
            "steps": ceil_div(terms, self.plan.depth),
            "splits": self.plan.splits,
            "groups": c.groups,
            "pixels": c.pixels,
            "patch_vectors": c.patch // channel_vector,
            "feature_vectors": c.features // FEATURE_VECTOR,
            "channel_vectors": _divisor(c.channels // channel_vector),
            "image_pitch": image_pitch,
            "pitches": tuple(pitches),
            "inputs": tuple(axis.inputs for axis in c.axes),
            "outputs": tuple(_divisor(axis.outputs) for axis in c.axes),
            "taps": tuple(_divisor(axis.taps) for axis in c.axes),
            "strides": tuple(axis.stride for axis in c.axes),
            "dilations": tuple(axis.dilation for axis in c.axes),
            "pads": tuple(axis.pad for axis in c.axes),
        }


def _passed(value: Sizes, scalars: dict[str, int]) -> str:
    """Adds sizes to the kernel's scalars, and gives the expression that reads them back.

    Triton's variants differ by which arguments are multiples of 16, so all are passed as odd numbers.
    """
    if isinstance(value, tuple):
        return "(" + "".join(_passed(part, scalars) + ", " for part in value) + ")"
    name = f"odd{len(scalars)}"
    scalars[name] = 2 * value + 1
    return f"{name} >> 1"


def _divisor(value: int) -> tuple[int, int, int]:
    """The number, and the multiplier and shift that divide a 31-bit number by it."""
    shift = 31 + log2(next_power_of_two(value))
    return value, ceil_div(1 << shift, value), shift


def _divmod(code: Code, number: str, divisor: str) -> str:
    product = f"{number}.to(tl.uint32).to(tl.int64) * {divisor}[1].to(tl.uint32).to(tl.int64)"
    quotient = code.let(f"({product} >> {divisor}[2]).to(tl.int32)")
    return f"{quotient}, {number} - {quotient} * {divisor}[0]"
