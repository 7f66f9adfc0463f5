"""Times scatters with and without `deterministic=True`, and checks that the deterministic ones repeat their bits.

python benchmarks/deterministic_scatter.py [--target sm_90] [--shrink 1000]
"""

import argparse
import sys
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import NamedTuple

import numpy as np
from timing import seconds_per_call

import hlocc

K, M = 1 << 10, 1 << 20


class Case(NamedTuple):
    updates: int
    rows: int
    width: int
    combiner: str = "add"  # or "" to overwrite
    dtype: str = "f32"
    skew: int = 1  # an index is `rows` times a uniform number to this power


CASES = [
    Case(4 * M, 100_000, 64),
    Case(4 * M, 100_000, 64, skew=8),
    Case(16 * K, 50_257, 768),
    Case(16 * K, 50_257, 768, dtype="bf16", skew=8),
    *(Case(4 * M, 100_000, width) for width in (3, 8, 12)),
    *(Case(10 * M, rows, 1) for rows in (256, 64 * K, M, 4 * M, 16 * M)),
    Case(10 * M, M, 1, skew=8),
    Case(10 * M, M, 1, dtype="f64"),
    Case(100_000, 16 * M, 1),
    Case(1000, 100, 1),
    Case(10 * M, M, 1, "multiply"),
    Case(10 * M, M, 1, ""),
    Case(M, 100_000, 64, ""),
]


def programs(case, target):
    """One that draws the indices and updates, and the scatter in both modes."""
    n, rows, width, combiner, t, skew = case
    draw = f"""
    zero = f32[] constant(0)  one = f32[] constant(1)  skew = f32[] constant({skew})  rows = f32[] constant({rows})
    skews = f32[{n}] broadcast(skew)  limits = f32[{n}] broadcast(rows)
    places = f32[{n}] rng(zero, one), distribution=rng_uniform
    values = f32[{n},{width}] rng(zero, one), distribution=rng_uniform
    both = tuple(s32[{n}] convert(multiply(power(places, skews), limits)), {t}[{n},{width}] convert(values))"""
    scatter = f"""
    f {{ a = {t}[] parameter(0)  b = {t}[] parameter(1)  {combiner and f"c = {combiner}(a, b)"} }}
    ENTRY main {{
      places = s32[{n}] parameter(0)  values = {t}[{n},{width}] parameter(1)
      start = {t}[] constant({int(combiner == "multiply")})  table = {t}[{rows},{width}] broadcast(start)
      result = scatter(table, places, values), to_apply=f, update_window_dims={{1}},
        inserted_window_dims={{0}}, scatter_dims_to_operand_dims={{0}}, index_vector_dim=1
    }}"""
    return hlocc.compile(draw, target), *(
        hlocc.compile(scatter, target, deterministic=x) for x in (False, True)
    )


def microseconds(executable, arguments):
    """The best of three batches of about 10 ms."""
    batch = partial(seconds_per_call, executable, arguments)
    batch(3)
    calls = max(1, min(200, int(0.01 / batch(1))))
    return 1e6 * min(batch(calls) for _ in range(3))


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--target")
    parser.add_argument(
        "--shrink", type=int, default=1, help="divide the numbers of updates and rows by this"
    )
    options = parser.parse_args()
    cases = [
        x._replace(updates=-(-x.updates // options.shrink), rows=-(-x.rows // options.shrink)) for x in CASES
    ]
    with ThreadPoolExecutor(8) as threads:
        compiled = list(threads.map(lambda case: programs(case, options.target), cases))
    repeats = []
    for case, (draw, usual, deterministic) in zip(cases, compiled):
        arguments = draw()
        before, after = microseconds(usual, arguments), microseconds(deterministic, arguments)
        first, second = (np.asarray(deterministic(*arguments)[0]).tobytes() for _ in range(2))
        repeats.append(first == second)
        print(
            f"{case}: {before:.0f} us, then {after:.0f} us, {after / before:.2f}x, same bits: {repeats[-1]}"
        )
    return not all(repeats)


if __name__ == "__main__":
    sys.exit(main())
