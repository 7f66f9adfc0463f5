"""Counts the instructions in the hot loops of a program's matrix kernels, and how their grids fill the chip.

    python tools/hot_loops.py FILE... [-t gfx942,gfx1100]

The counts are static, and no GPU is needed. `mfma` is the MFMAs' share of the cycles, at 32 for a 32x32, 16 for a
16x16 and 4 for any other instruction. `fill` is the share of compute units that have a block, over all rounds.
"""

import argparse
import math
from pathlib import Path

from hlocc import driver, frontend
from hlocc.cli.console import table
from hlocc.intmath import round_up
from hlocc.options import Options
from hlocc.targets import parse_target
from hlocc.toolchain.hot_loop import hot_loop
from hlocc.toolchain.resources import kernel_resources

COLUMNS = "instructions matrix each mfma barriers registers scratch waves blocks fill"


def rows(path, target):
    module = driver.read_module(frontend.load_source(path))
    for kernel in driver.Compilation(module, target, Options(libraries=False), listings=True).kernels:
        loop = hot_loop(kernel.assembly)
        if loop and loop.matrix_instructions:
            used, blocks = kernel_resources(kernel, target), math.prod(kernel.grid)
            yield [
                f"{path.stem} {target.name} {kernel.name.rpartition('_')[0]}",
                loop.instructions,
                loop.matrix_instructions,
                f"{loop.instructions / loop.matrix_instructions:.1f}",
                f"{loop.mfma_share:.0%}" if target.matrix_unit == "mfma" else "-",
                loop.count("s_barrier(_wait)?$|bar"),
                used.registers,
                used.scratch_bytes,
                used.waves,
                blocks,
                f"{blocks / round_up(blocks, target.compute_units):.0%}",
            ]


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("files", nargs="+", type=Path)
    parser.add_argument("-t", "--targets", default="gfx942,gfx1100", help="separated by commas")
    options = parser.parse_args()
    targets = [parse_target(name) for name in options.targets.split(",")]
    found = [row for path in options.files for target in targets for row in rows(path, target)]
    print(table(["kernel", *(f">{name}" for name in COLUMNS.split())], found))


if __name__ == "__main__":
    main()
