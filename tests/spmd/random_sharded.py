"""Random programs with random shardings, run by hlocc and by XLA's CPU back end.

python tests/spmd/random_sharded.py FIRST_SEED LAST_SEED [--shardings]
"""

import os
import random
import sys
import traceback

os.environ |= {"JAX_PLATFORMS": "hlocc,cpu", "HLOCC_TARGET": "cpu", "JAX_NUM_CPU_DEVICES": "8"}

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from jax.sharding import Mesh, NamedSharding
from jax.sharding import PartitionSpec as P

MESHES = [(4,), (2, 2), (8,), (2, 4), (4, 2), (2, 2, 2)]
SIZES = [1, 2, 3, 4, 4, 6, 7, 8, 8, 8, 12, 16]
STEPS = []


def step(function):
    STEPS.append(function)
    return function


class Program:
    """Draws a program. Its values are small integers held as floats, so any order of summing is exact."""

    def __init__(self, seed, devices, is_split):
        self.is_split = is_split
        self.random = random.Random(seed)
        sizes = self.random.choice(MESHES)
        self.mesh = Mesh(np.reshape(devices[: np.prod(sizes)], sizes), tuple("abc"[: len(sizes)]))
        self.values = []

    def shape(self):
        return tuple(self.random.choice(SIZES) for _ in range(self.random.randint(1, 3)))

    def spec(self, shape, even, manual=()):
        dims, names = [[] for _ in shape], [name for name in self.mesh.axis_names if name not in manual]
        for name in self.random.sample(names, len(names)):
            for dim in self.random.sample(range(len(shape)), min(len(shape), 2)):
                count = np.prod([self.mesh.shape[other] for other in (*dims[dim], name)])
                if self.random.random() < 0.75 and not (even and shape[dim] % count):
                    dims[dim].append(name)
                    break
        return P(*(tuple(axes) or None for axes in dims))

    def sharding(self, shape, even):
        spec = self.spec(shape, even)
        return NamedSharding(self.mesh, spec if self.is_split else P())

    def constrained(self, x):
        return lax.with_sharding_constraint(x, self.sharding(x.shape, even=False))

    def like(self, *shape):
        """An earlier value of this shape, or one that is made from an earlier value."""
        found = [x for x in self.values if x.shape == shape]
        if found:
            return self.random.choice(found)
        pattern = (np.arange(np.prod(shape)).reshape(shape) * 7 % 11 - 5).astype(np.float32)
        return self.constrained(pattern + jnp.ravel(self.values[0])[0])

    def indices(self, shape, low, high):
        return self.like(*shape).astype(jnp.int32) * 5 % (high - low) + low

    def axis(self, x):
        return self.random.randrange(x.ndim)

    def run(self, steps, arguments):
        self.values = list(arguments)
        for function in steps:
            x = self.values[-1] if self.random.random() < 0.7 else self.random.choice(self.values)
            y = lax.rem(function(self, x).astype(jnp.float32), 13.0)
            y = y if y.ndim else y[None]
            y = y.reshape(-1, *y.shape[-2:]) if y.ndim > 4 else y
            self.values.append(self.constrained(y) if self.random.random() < 0.4 else y)
        return self.values[len(arguments) :][::-2]


@step
def elementwise(p, x):
    return jnp.where(x > 0, x * p.like(*x.shape), p.like(*x.shape[-1:]))


@step
def positions(p, x):
    return x + lax.broadcasted_iota(jnp.float32, x.shape, p.axis(x))


@step
def transpose(p, x):
    return x.transpose(p.random.sample(range(x.ndim), x.ndim))


@step
def reshape(p, x):
    dims, rest = [], x.size
    for _ in range(p.random.randint(0, 2)):
        dims.append(p.random.choice([n for n in range(1, rest + 1) if rest % n == 0]))
        rest //= dims[-1]
    return x.reshape(*dims, rest)


@step
def product(p, x):
    if x.ndim > 2 and p.random.random() < 0.5:
        return jnp.einsum("b...k,bkn->b...n", x, p.like(x.shape[0], x.shape[-1], p.random.choice(SIZES)))
    axis = p.axis(x)
    return jnp.tensordot(x, p.like(x.shape[axis], p.random.choice(SIZES)), (axis, 0))


@step
def sum_of_products(p, x):
    n = p.random.choice(SIZES)
    return x @ p.like(x.shape[-1], n) + (x + 1) @ p.like(x.shape[-1], n)


@step
def reduction(p, x):
    axis = p.axis(x)
    return p.random.choice(
        [
            lambda: x.sum(tuple({axis, p.axis(x)})),
            lambda: x.max(axis) - x.min(axis),
            lambda: x.argmax(axis),
            lambda: (x > -9).all(axis),
            lambda: jnp.where(x > 3, -1.0, 1.0).prod(axis),
            lambda: (x * 1j + 2).sum(axis).imag,
        ]
    )()


@step
def strided_slice(p, x):
    starts = [p.random.randrange(n) * p.random.randint(0, 1) for n in x.shape]
    limits = [p.random.choice([n, p.random.randint(start + 1, n)]) for start, n in zip(starts, x.shape)]
    return lax.slice(x, starts, limits, [p.random.choice([1, 1, 1, 2, 3]) for _ in starts])


@step
def pad(p, x):
    edges = [
        (p.random.randint(-(n > 1), 3), p.random.randint(0, 5), p.random.choice([0, 0, 0, 1]))
        for n in x.shape
    ]
    return lax.pad(x, 3.0, edges)


@step
def rearrange(p, x):
    axis = p.axis(x)
    other = p.like(*x.shape[:axis], p.random.choice(SIZES), *x.shape[axis + 1 :])
    shift = p.random.randint(-3, 3)
    return p.random.choice(
        [jnp.flip(x, axis), jnp.roll(x, shift, axis), jnp.concatenate([x, other, x], axis)]
    )


@step
def dynamic_window(p, x):
    sizes = [p.random.choice([1, n, p.random.randint(1, n)]) for n in x.shape]
    starts = [p.indices((2,), 0, n + 2)[1] for n in x.shape]
    if p.random.random() < 0.4:
        return lax.dynamic_slice(x, starts, sizes)
    return lax.dynamic_update_slice(x, p.like(*sizes), starts)


@step
def gather(p, x):
    axis = p.axis(x)
    if p.random.random() < 0.5:
        return jnp.take(x, p.indices(p.shape()[:2], -2, x.shape[axis] + 2), axis, mode="clip")
    shape = (*x.shape[:axis], p.random.choice(SIZES), *x.shape[axis + 1 :])
    return jnp.take_along_axis(x, p.indices(shape, 0, x.shape[axis]), axis)


@step
def scatter(p, x):
    axis, count = p.axis(x), p.random.choice(SIZES)
    kind = p.random.choice(["add", "add", "max", "set"])
    rows = jnp.arange(count) * 3 + 1 if kind == "set" else p.indices((count,), 0, x.shape[axis] + 2)
    updates = p.like(*x.shape[:axis], count, *x.shape[axis + 1 :])
    return getattr(x.at[(slice(None),) * axis + (rows,)], kind)(updates, mode="drop")


@step
def ordering(p, x):
    axis, k = p.axis(x), p.random.randint(1, x.shape[-1])
    return p.random.choice([jnp.sort(x, axis), jnp.cumsum(x, axis), lax.top_k(x, k)[0]])


@step
def pooling(p, x):
    window = [p.random.randint(1, min(n, 3)) for n in x.shape]
    strides, padding = [p.random.randint(1, w) for w in window], p.random.choice(["SAME", "VALID"])

    def pool(x):
        return lax.reduce_window(x, -np.inf, lax.max, window, strides, padding)

    return pool(x) if p.random.random() < 0.7 else jax.grad(lambda x: pool(x).sum())(x)


@step
def convolution(p, x):
    image = (
        x
        if x.ndim == 3
        else p.like(p.random.choice([2, 4]), p.random.choice([2, 4, 8]), p.random.choice([12, 16]))
    )
    groups = p.random.choice([n for n in (1, 1, 2, image.shape[1]) if image.shape[1] % n == 0])
    kernel = p.like(groups * p.random.randint(1, 4), image.shape[1] // groups, p.random.randint(1, 3))
    stride, dilation = p.random.randint(1, 2), p.random.randint(1, 2)

    def convolve(image, kernel):
        return lax.conv_general_dilated(image, kernel, (stride,), "SAME", None, (dilation,), None, groups)

    y, pull_back = jax.vjp(convolve, image, kernel)
    return p.random.choice([y, *pull_back(p.like(*y.shape))])


@step
def loop(p, x):
    row = x.shape[1:] or (1,)
    weights, start = p.like(row[-1], row[-1]), p.like(*row)

    def body(carry, y):
        carry = lax.rem(carry @ weights + y, 7.0)
        return carry, p.constrained(carry)

    last, stacked = lax.scan(body, start, x, reverse=p.random.random() < 0.5)
    return stacked + last


@step
def branch(p, x):
    other = p.like(*x.shape)
    return lax.cond(x.sum() > 0, lambda: p.constrained(x + other), lambda: jnp.flip(x, 0) - x.sum(0))


@step
def manual(p, x):
    names = p.random.sample(p.mesh.axis_names, p.random.randint(1, len(p.mesh.axis_names)))
    spec = p.spec(x.shape, even=True, manual=set(p.mesh.axis_names) - set(names))

    def body(block):
        varying = tuple(jax.tree.leaves(tuple(spec)))
        return block * (lax.axis_index(varying[0]) if varying else 2) + lax.psum(block.sum(0), varying[-1:])

    return jax.shard_map(body, mesh=p.mesh, in_specs=spec, out_specs=spec, axis_names=set(names))(x)


@step
def random_numbers(p, x):
    return x + jax.random.bits(jax.random.key(p.like(2)[0].astype(jnp.int32)), x.shape) % 5


def draw(seed, platform, is_split=True):
    """Returns the names of a program's steps, its function, and its arguments."""
    program = Program(seed, jax.devices(platform), is_split)
    steps = program.random.choices(STEPS, k=program.random.randint(2, 5))
    arguments = []
    for number in range(2):
        values = np.random.default_rng([seed, number]).integers(-6, 7, program.shape()).astype(np.float32)
        arguments.append(jax.device_put(values, program.sharding(values.shape, even=True)))
    return [function.__name__ for function in steps], jax.jit(lambda *xs: program.run(steps, xs)), arguments


def check(seed, with_shardings):
    """Raises if any device's values differ, and returns whether the results' shardings are XLA's too.

    The values come from XLA on whole arrays, since its own partitioner aborts on some of these programs.
    """
    (names, whole, replicas), (_, split, shards) = draw(seed, "cpu", False), draw(seed, "hlocc")
    found = split(*shards)
    for ours, theirs in zip(found, whole(*replicas), strict=True):
        for shard in ours.addressable_shards:
            np.testing.assert_array_equal(shard.data, np.asarray(theirs)[shard.index], f"steps {names}")
    if not with_shardings or "pad" in names:
        return True
    _, function, arguments = draw(seed, "cpu")
    return all(
        list(ours.sharding.devices_indices_map(ours.shape).values())
        == list(theirs.devices_indices_map(ours.shape).values())
        for ours, theirs in zip(found, function.lower(*arguments).compile().output_shardings)
    )


def main(first, last, with_shardings):
    failed, sharded_otherwise = [], []
    for seed in range(first, last):
        try:
            if not check(seed, with_shardings):
                sharded_otherwise.append(seed)
        except Exception:
            print(f"seed {seed}: {traceback.format_exc(-3)}", file=sys.stderr, flush=True)
            failed.append(seed)
    print(f"{last - first} programs; wrong: {failed}; sharded otherwise than by XLA: {sharded_otherwise}")
    return bool(failed)


if __name__ == "__main__":
    sys.exit(main(int(sys.argv[1]), int(sys.argv[2]), "--shardings" in sys.argv))
