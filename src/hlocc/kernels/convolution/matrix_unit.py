"""Convolution as an implicit matrix product, in Triton.

The left factor has a row for each output pixel and a column for each input of a patch, and is gathered from the
image tile by tile. A forward convolution sums over its columns, and a filter's gradient over its rows. Sizes are
arguments, so that a network needs only a few variants.
"""

from math import prod

from hlocc.codegen.triton_lines import Lines
from hlocc.codegen.triton_text import element_type, pointer_type
from hlocc.dsl.source import TritonSource
from hlocc.ir.convolution import FORWARD
from hlocc.ir.shape import row_major_strides
from hlocc.kernels.convolution.steps import GpuConvolution
from hlocc.targets import Target

_FEATURE_GRAIN = 8


def emit_triton_convolution(kernel: GpuConvolution, target: Target) -> TritonSource:
    program, (c, tiling, result_type) = _Program(kernel), kernel
    program.write("tf32" if target.vendor == "nvidia" and not c.exact else "ieee")
    name = "convolution" if c.kind == FORWARD else "convolution_filter_gradient"
    # Triton's variants differ by which arguments are multiples of 16, so all are passed as odd numbers.
    scalars = tuple(2 * value + 1 for value in program.arguments.values())
    function = program.code.function(name, 3, [f"odd_{name}" for name in program.arguments])
    pointers = tuple(map(pointer_type, (c.dtype, c.dtype, result_type)))
    grid = (program.row_blocks * program.column_blocks * c.groups * tiling.splits, 1, 1)
    return TritonSource(function, pointers, scalars, {}, grid, tiling.warps, tiling.stages)


class _Program:
    def __init__(self, kernel: GpuConvolution) -> None:
        self.c, self.tiling, self.result_type = c, tiling, _ = kernel
        self.code = Lines()
        self.row_blocks = -(-c.rows_and_terms[0] // tiling.rows)
        self.column_blocks = -(-c.features // tiling.columns)
        # Channels are counted in grains, which lie together in memory and are loaded as one vector.
        self.grain = min(c.channels, 16 // c.dtype.itemsize)
        sizes = map(prod, (c.input_dims, c.output_dims, (tiling.splits, *c.filter_dims)))
        self.wide = ".to(tl.int64)" * (max(sizes) >= 2**30)
        self.arguments = {
            "rows": c.rows_and_terms[0],
            "terms": c.rows_and_terms[1],
            "pixels": c.pixels,
            "patch_grains": c.patch // self.grain,
            "groups": c.groups,
            "feature_grains": c.features // _FEATURE_GRAIN,
            "row_blocks": self.row_blocks,
            "column_blocks": self.column_blocks,
            "steps": -(-c.rows_and_terms[1] // tiling.terms),
            "splits": tiling.splits,
        }
        self._divisor("channel_grains", c.channels // self.grain)
        pitches = row_major_strides(c.input_dims[:-1])
        self.arguments["image_pitch"] = pitches[0]
        for number, (axis, pitch) in enumerate(zip(c.axes, pitches[1:])):
            self._divisor(f"outputs{number}", axis.outputs)
            self._divisor(f"taps{number}", axis.taps)
            values = {
                "inputs": axis.inputs,
                "stride": axis.stride,
                "dilation": axis.dilation,
                "pad": axis.pad,
            }
            self.arguments |= {
                f"{name}{number}": value for name, value in (values | {"pitch": pitch}).items()
            }

    def _divisor(self, name: str, value: int) -> None:
        """Dividing a 31-bit number by it is a multiplication and a shift."""
        shift = 31 + (value - 1).bit_length()
        self.arguments |= {name: value, f"{name}_magic": -(-(1 << shift) // value), f"{name}_shift": shift}

    def _take_digit(self, number: str, digit: str, divisor: str) -> None:
        wide = f"{number}.to(tl.uint32).to(tl.int64) * {divisor}_magic.to(tl.uint32).to(tl.int64)"
        self.code(f"{number}_rest = ({wide} >> {divisor}_shift).to(tl.int32)")
        self.code(f"{digit} = {number} - {number}_rest * {divisor}")
        self.code(f"{number} = {number}_rest")

    def _pixels(self, block: str, size: int) -> None:
        code, start = self.code, "image * image_pitch"
        code(f"pixel = {block} * {size} + tl.arange(0, {size})[:, None]")
        code("image = pixel")
        for axis in reversed(range(len(self.c.axes))):
            self._take_digit("image", f"output{axis}", f"outputs{axis}")
            code(f"corner{axis} = output{axis} * stride{axis} - pad{axis}")
            start += f" + corner{axis} * pitch{axis}"
        code(f"pixel_offset = ({start}){self.wide} * (groups * channel_grains) * {self.grain}")
        code("is_pixel = pixel < pixels")

    def _patch(self, block: str, size: int) -> None:
        code, shift = self.code, "0"
        code(f"patch = {block} * {size} + tl.arange(0, {size})[None, :]")
        code(f"grain = patch // {self.grain}")
        code("is_patch = grain < patch_grains")
        self._take_digit("grain", "channel", "channel_grains")
        for axis in reversed(range(len(self.c.axes))):
            self._take_digit("grain", f"tap{axis}", f"taps{axis}")
            code(f"reach{axis} = tap{axis} * dilation{axis}")
            shift += f" + reach{axis} * pitch{axis}"
        grains = f"(({shift}){self.wide} * groups + group) * channel_grains + channel"
        code(f"patch_offset = ({grains}) * {self.grain} + patch % {self.grain}")

    def write(self, precision: str) -> None:
        code, tiling, is_forward = self.code, self.tiling, self.c.kind == FORWARD
        for name in self.arguments:
            code(f"{name} = odd_{name} >> 1")
        code("program = tl.program_id(0)")
        for digit, size in (
            ("column_block", "column_blocks"),
            ("row_block", "row_blocks"),
            ("group", "groups"),
        ):
            code(f"{digit} = program % {size}")
            code(f"program = program // {size}")
        code(f"feature = column_block * {tiling.columns} + tl.arange(0, {tiling.columns})")
        code(f"is_feature = (feature // {_FEATURE_GRAIN} < feature_grains)[None, :]")
        code(f"column = (group * feature_grains * {_FEATURE_GRAIN} + feature)[None, :]")
        code(f"line = groups * feature_grains * {_FEATURE_GRAIN}")
        row, term = ("pixel", "patch") if is_forward else ("patch", "pixel")
        place = {"pixel": self._pixels, "patch": self._patch}
        place[row]("row_block", tiling.rows)
        code(f"total = tl.zeros([{tiling.rows}, {tiling.columns}], tl.float32)")
        code("share = (steps + splits - 1) // splits")
        with code.block("for step in range(program * share, tl.minimum((program + 1) * share, steps)):"):
            place[term]("step", tiling.terms)
            code("inside = is_pixel & is_patch")
            for axis in range(len(self.c.axes)):
                position = f"(corner{axis} + reach{axis}).to(tl.uint32)"
                code(f"inside &= {position} < inputs{axis}.to(tl.uint32)")
            code("left = tl.load(p0 + (pixel_offset + patch_offset), inside, 0.0)")
            code(f"term = step * {tiling.terms} + tl.arange(0, {tiling.terms})[:, None]")
            code(f"right = tl.load(p1 + (term{self.wide} * line + column), (term < terms) & is_feature, 0.0)")
            left = "left" if is_forward else "tl.trans(left)"
            code(f"total = tl.dot({left}, right, total, input_precision='{precision}')")
        code(f"row = row_block * {tiling.rows} + tl.arange(0, {tiling.rows})[:, None]")
        offsets = f"(program * rows + row){self.wide} * line + column"
        value = f"total.to({element_type(self.result_type)})"
        code(f"tl.store(p2 + ({offsets}), {value}, (row < rows) & is_feature)")
