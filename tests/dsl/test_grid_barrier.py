"""Blocks that wait for each other, on an emulator that refuses whatever could hang on a GPU."""

import numpy as np
import pytest
from gpu_kernels import emulate, setting_for

from hlocc.dsl import KernelBuilder
from hlocc.dsl.builder import BlockSizeError
from hlocc.dsl.grid_barrier import GridBarrier
from hlocc.emulator.faults import EmulatorError
from hlocc.ir.dtypes import U32
from hlocc.targets import parse_target
from hlocc.toolchain.llvm_backend import compile_llvm

BLOCKS, THREADS, STEPS = 5, 256, 4
START = np.arange(2 * BLOCKS * THREADS, dtype=np.uint32).reshape(2, BLOCKS, THREADS)


def pass_around(k):
    """In each step a block takes the numbers of the next one."""
    numbers, counter = k.arguments([], [U32, U32], aliased=(0, 1))
    numbers = numbers.shaped(*START.shape)
    with k.grid(BLOCKS, THREADS) as block:
        barrier = GridBarrier(k, counter, BLOCKS)
        with k.range(STEPS) as step:
            numbers[~step & 1, block, k.thread] = (
                numbers[step & 1, (block + 1) % BLOCKS, THREADS - 1 - k.thread] * 3
            )
            barrier.arrive()
            barrier.wait()


def run(chip, blocks=BLOCKS, order="together", **changes):
    k = KernelBuilder(parse_target(chip))
    pass_around(k)
    kernel = compile_llvm(k.finish("sample")._replace(**changes), "sample", setting_for(chip))
    return emulate(chip, kernel, [START, np.zeros(1, np.uint32)], (blocks, 1, 1), order)[0][0]


@pytest.mark.parametrize("order", ["together", "forward", "reverse"])
@pytest.mark.parametrize("chip", ["gfx942", "gfx1100"])
def test_each_block_sees_what_the_others_wrote(chip, order):
    np.testing.assert_array_equal(run(chip, order=order), np.roll(START[0], -STEPS, 0) * 3**STEPS)


def test_an_ordinary_launch_is_refused():
    with pytest.raises(EmulatorError, match="the launch is not cooperative"):
        run("gfx942", is_cooperative=False)


def test_a_block_that_never_arrives_is_reported():
    with pytest.raises(EmulatorError, match="waits for a write that no other wave makes"):
        run("gfx942", blocks=BLOCKS - 1)


def test_such_a_kernel_cannot_be_part_of_another():
    with pytest.raises(BlockSizeError):
        KernelBuilder(parse_target("gfx942")).subroutine(pass_around)
