"""Convolution layers of every shape, each with its two gradients."""

from typing import NamedTuple

import jax
import numpy as np

from hlocc.program.thunks import LibraryThunk, walk


class Case(NamedTuple):
    image: tuple  # batch, channels, then the spatial sizes
    kernel: tuple  # features, channels of a group, then the taps
    layouts: tuple = ("NHWC", "HWIO", "NHWC")
    settings: dict | None = None


CASES = {
    "same": Case((2, 12, 9, 11), (20, 12, 3, 3)),
    "stem": Case((3, 3, 30, 28), (16, 3, 7, 7), settings={"window_strides": (2, 2)}),
    "strided": Case((2, 40, 8, 8), (136, 40, 3, 3), settings={"window_strides": (2, 2)}),
    "pointwise": Case((2, 16, 7, 8), (24, 16, 1, 1), settings={"window_strides": (2, 2)}),
    "channels first": Case((2, 6, 9, 7), (10, 6, 2, 3), ("NCHW", "OIHW", "NCHW"), {"padding": "VALID"}),
    "dilated 1-D": Case((3, 5, 400), (9, 5, 4), ("NWC", "WIO", "NWC"), {"rhs_dilation": (3,)}),
    "3-D": Case((1, 4, 5, 6, 7), (8, 4, 3, 2, 3), ("NDHWC", "DHWIO", "NDHWC"), {"window_strides": (1, 2, 3)}),
    "transposed": Case(
        (2, 9, 5, 6), (7, 9, 4, 3), settings={"lhs_dilation": (2, 3), "padding": ((2, 2), (3, 1))}
    ),
    "cut edges": Case((2, 5, 12, 9), (6, 5, 3, 3), settings={"padding": ((-2, 1), (4, -1))}),
    "grouped": Case(
        (2, 15, 8, 7), (18, 5, 3, 3), settings={"feature_group_count": 3, "window_strides": (2, 1)}
    ),
    "batch groups": Case((4, 5, 6, 6), (12, 5, 3, 2), settings={"batch_group_count": 2}),
    "depthwise": Case(
        (2, 10, 9, 9), (20, 1, 3, 3), settings={"feature_group_count": 10, "window_strides": (2, 2)}
    ),
    "wide depthwise": Case((2, 24, 9, 11), (24, 1, 5, 5), settings={"feature_group_count": 24}),
    "strided depthwise": Case(
        (3, 18, 10, 13), (18, 1, 3, 3), settings={"feature_group_count": 18, "window_strides": (2, 2)}
    ),
    "single depthwise": Case((2, 1, 21, 37), (1, 1, 5, 13)),
    "dilated 1-D depthwise": Case(
        (2, 16, 150),
        (16, 1, 9),
        ("NWC", "WIO", "NWC"),
        {"feature_group_count": 16, "rhs_dilation": (2,), "padding": ((16, -3),)},
    ),
}


def random_case(seed):
    rng = np.random.default_rng(seed)
    rank = int(rng.integers(1, 4))

    def numbers(low, high):
        return tuple(rng.integers(low, high, rank).tolist())

    groups, batch_groups = [(1, 1), (1, 1), (2, 1), (1, 2)][seed % 4]
    channels, features = rng.integers(1, 12, 2).tolist()
    settings = {
        "window_strides": numbers(1, int(rng.integers(2, 5))),
        "padding": tuple(zip(numbers(-1, 4), numbers(0, 4))),
        "lhs_dilation": numbers(1, int(rng.integers(2, 4))),
        "rhs_dilation": numbers(1, 3),
        "feature_group_count": groups,
        "batch_group_count": batch_groups,
    }
    layouts = tuple("".join(rng.permutation([*roles, *"DHW"[:rank]])) for roles in ("NC", "OI", "NC"))
    image = (2 * batch_groups, channels * groups, *numbers(8, 11))
    return Case(image, (features * groups * batch_groups, channels, *numbers(1, 5)), layouts, settings)


def layer(case, dtype):
    """A function that gives the output and both gradients, and arguments for it."""
    labels = jax.lax.conv_dimension_numbers(case.image, case.kernel, case.layouts)
    settings = {"window_strides": (1,) * (len(case.image) - 2), "padding": "SAME", **(case.settings or {})}

    def convolve(x, w):
        precision = "highest" if dtype == np.float32 else None
        return jax.lax.conv_general_dilated(x, w, dimension_numbers=labels, precision=precision, **settings)

    def both(x, w, upstream):
        y, pullback = jax.vjp(convolve, x, w)
        return y, pullback(upstream)

    rng = np.random.default_rng(0)
    x, w = (
        np.ascontiguousarray(rng.standard_normal(dims).astype(dtype).transpose(np.argsort(order)))
        for dims, order in zip((case.image, case.kernel), labels)
    )
    return both, (x, w, rng.standard_normal(jax.eval_shape(convolve, x, w).shape).astype(dtype))


def library_calls(executable):
    """The configuration of each convolution that a library runs."""
    thunks = (thunk for thunk in walk(executable._program.thunks) if isinstance(thunk, LibraryThunk))
    return [thunk.config for thunk in thunks if thunk.name == "convolution"]
