"""Programs outside the fixed benchmark, which show whether its gains carry over. Sizes are awkward on purpose."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import lax
from workloads import F32, WORKLOADS, gpt2_arguments, gpt2_block, gpt2_step, workload

_FIXED = set(WORKLOADS)


@workload(tiny=(13, 9), cpu=(601, 50), gpu=(3001, 100))
def mandelbrot(rand, rng, side, steps):
    def fn(re, im):
        def step(_, state):
            x, y, count = state
            inside = x * x + y * y < 4
            return (
                jnp.where(inside, x * x - y * y + re, x),
                jnp.where(inside, 2 * x * y + im, y),
                count + inside,
            )

        return lax.fori_loop(0, steps, step, (re, im, jnp.zeros_like(re)))[2]

    return fn, (rand(side, side, scale=0.25, dtype=F32), rand(side, side, scale=0.25, dtype=F32))


@workload(tiny=(5, 4), cpu=(100, 2000), gpu=(100, 2000))
def pendulums(rand, rng, count, steps):
    def slope(state):
        angle, speed = state
        return jnp.stack([speed, 0.1 * (jnp.roll(angle, 1) - angle) - jnp.sin(angle) - 0.3 * speed])

    def step(state, _, h=0.002):
        a = slope(state)
        b = slope(state + h / 2 * a)
        c = slope(state + h / 2 * b)
        state += h / 6 * (a + 2 * b + 2 * c + slope(state + h * c))
        return state, (state[1] ** 2).sum()

    return lambda state: lax.scan(step, state, length=steps), (rand(2, count, dtype=F32),)


@workload(tiny=(9,), cpu=(301,), gpu=(1501,))
def conjugate_gradient(rand, rng, side):
    def operator(u):
        p = jnp.pad(u, 1)
        return 4.05 * u - p[:-2, 1:-1] - p[2:, 1:-1] - p[1:-1, :-2] - p[1:-1, 2:]

    return lambda b: jax.scipy.sparse.linalg.cg(operator, b, tol=1e-6, maxiter=60)[0], (
        rand(side, side, dtype=F32),
    )


@workload(tiny=(50, 3, 5), cpu=(50000, 24, 30), gpu=(2000000, 24, 100))
def kmeans_step(rand, rng, points, width, clusters):
    def fn(x, centres):
        nearest = ((x[:, None] - centres) ** 2).sum(-1).argmin(1)
        sizes = jax.ops.segment_sum(jnp.ones(points), nearest, clusters)
        return jax.ops.segment_sum(x, nearest, clusters) / jnp.maximum(sizes, 1)[:, None]

    centres = rand(clusters, width, scale=3.0, dtype=F32)
    return fn, (
        centres[rng.integers(0, clusters, points)] + rand(points, width, scale=0.1, dtype=F32),
        centres,
    )


@workload(tiny=(7, 30), cpu=(1000, 1500), gpu=(10000, 5000))
def dropout(rand, rng, rows, cols):
    def fn(x, key):
        bits = jax.random.bits(jax.random.wrap_key_data(key), x.shape, np.uint32)
        return jnp.where(bits > 2**29, x / 0.875, 0)

    return fn, (rand(rows, cols), np.array([1, 2], np.uint32))


@workload(tiny=(2, 3, 5), cpu=(16, 48, 57), gpu=(128, 192, 57))
def batchnorm_nchw(rand, rng, batch, channels, side):
    def fn(x):
        wide = x.astype(F32)
        centred = wide - wide.mean((0, 2, 3), keepdims=True)
        return jax.nn.relu(centred * lax.rsqrt(wide.var((0, 2, 3), keepdims=True) + 1e-5)).astype(x.dtype)

    return fn, (rand(batch, channels, side, side),)


@workload(tiny=(6, 3), cpu=(70, 20), gpu=(250, 50))
def periodic_wave(rand, rng, side, steps):
    def step(_, state):
        u, before = state
        around = sum(jnp.roll(u, shift, axis) for shift in (1, -1) for axis in range(3))
        return 2 * u - before + 0.1 * (around - 6 * u), u

    return lambda u: lax.fori_loop(0, steps, step, (u, u))[0], (rand(side, side, side, dtype=F32),)


@workload(tiny=(9, 11), cpu=(333, 10007), gpu=(4099, 50257))
def logit_loss(rand, rng, rows, classes):
    def loss(logits, labels):
        return -jnp.take_along_axis(jax.nn.log_softmax(logits.astype(F32)), labels[:, None], 1).mean()

    return jax.value_and_grad(loss), (rand(rows, classes), rng.integers(0, classes, rows, dtype=np.int32))


@workload(tiny=(5, 4), cpu=(300, 48), gpu=(1000, 200))
def viterbi(rand, rng, steps, states):
    def fn(transitions, emissions):
        def step(score, emission):
            paths = score[:, None] + transitions
            return paths.max(0) + emission, jax.nn.logsumexp(paths, 0)

        return lax.scan(step, emissions[0], emissions)

    return fn, (rand(states, states, dtype=F32), rand(steps, states, dtype=F32))


@workload(tiny=(2, 5, 2, 8), cpu=(4, 500, 12, 96), gpu=(16, 2000, 24, 96))
def rotary_heads(rand, rng, batch, length, heads, depth):
    def fn(x, angle):
        even, odd = x[..., ::2], x[..., 1::2]
        cos, sin = (f(angle)[:, None].astype(x.dtype) for f in (jnp.cos, jnp.sin))
        return jnp.stack([even * cos - odd * sin, even * sin + odd * cos], -1).reshape(x.shape).swapaxes(1, 2)

    return fn, (rand(batch, length, heads, depth), rand(length, depth // 2, dtype=F32))


@workload(tiny=(5, 3), cpu=(5003, 100), gpu=(200003, 100))
def lorenz_ensemble(rand, rng, count, steps):
    def slope(p):
        x, y, z = p.T
        return jnp.stack([10 * (y - x), x * (28 - z) - y, x * y - 8 / 3 * z], -1)

    def step(_, p, h=0.002):
        return p + h * slope(p + h / 2 * slope(p))

    return lambda p: lax.fori_loop(0, steps, step, p), (rand(count, 3, dtype=F32),)


@workload(tiny=(4, 2, 5), cpu=(128, 2, 250), gpu=(512, 8, 1500))
def selective_scan(rand, rng, steps, batch, width):
    def fn(decay, *inputs):
        def step(h, now):
            x, rate, write, read = now
            h = jnp.exp(-jax.nn.softplus(rate)[..., None] * decay**2) * h + x[..., None] * write[:, None]
            return h, (h * read[:, None]).sum(-1)

        return lax.scan(step, jnp.zeros((batch, width, 16)), inputs)[1]

    inputs = (rand(steps, batch, size, dtype=F32) for size in (width, width, 16, 16))
    return fn, (rand(width, 16, dtype=F32), *inputs)


@workload(tiny=(7, 9), cpu=(360, 642), gpu=(2160, 3842))
def warp_image(rand, rng, height, width):
    def fn(image, flow):
        places = list(jnp.mgrid[:height, :width] + flow)
        return jax.vmap(lambda plane: jax.scipy.ndimage.map_coordinates(plane, places, 1), 2, 2)(image)

    # Sixteenths keep the places exact in f32.
    flow = rng.integers(-64, 64, (2, height, width)).astype(F32) / 16
    return fn, (rand(height, width, 3, dtype=F32), flow)


@workload(tiny=(1, 12), cpu=(4, 240), gpu=(16, 480))
def spectral_filter(rand, rng, batch, side):
    def fn(x, gain):
        return jnp.fft.irfft2(jnp.fft.rfft2(x) * gain)

    return fn, (rand(batch, side, side, dtype=F32), rand(side, side // 2 + 1, dtype=F32))


@workload(tiny=(2, 64), cpu=(4, 1024), gpu=(4, 6144))
def quantized_layers(rand, rng, rows, width):
    def fn(x, layers):
        for weights, scales in layers:
            x = jnp.tanh(x @ (weights.astype(x.dtype) * scales).reshape(width, width))
        return x

    def layer():
        weights = rng.integers(-127, 128, (width // 32, 32, width), dtype=np.int8)
        return weights, rand(width // 32, 1, width, scale=0.01 * width**-0.5)

    return fn, (rand(rows, width), [layer() for _ in range(4)])


@workload(tiny=(1, 9, 16), cpu=(2, 28, 48), gpu=(64, 56, 96))
def depthwise_block(rand, rng, batch, side, channels):
    def loss(kernel, mixer, x):
        layout = ("NHWC", "HWIO", "NHWC")
        y = lax.conv_general_dilated(x, kernel, (1, 1), "SAME", None, None, layout, channels)
        return jnp.square((x + jax.nn.gelu(y @ mixer)).astype(F32)).mean()

    weights = rand(7, 7, 1, channels, scale=0.1), rand(channels, channels, scale=0.1)
    return jax.grad(loss, (0, 1, 2)), (*weights, rand(batch, side, side, channels))


@workload(tiny=(50, 20), cpu=(5003, 100), gpu=(300007, 200))
def coordinate_mlp(rand, rng, points, width):
    def loss(weights, x):
        for w in weights:
            x = jnp.tanh(x @ w)
        return jnp.square(x).mean()

    sizes = (3, width, width, width, 4)
    weights = [rand(a, b, scale=a**-0.5, dtype=F32) for a, b in itertools.pairwise(sizes)]
    return jax.grad(loss), (weights, rand(points, 3, dtype=F32))


@workload(tiny=(2, 2, 16, 32, 2, 64), cpu=(4, 2, 128, 256, 4, 4096), gpu=(12, 8, 1024, 768, 12, 50304))
def gpt2_scan_train(rand, rng, layers, batch, length, width, heads, vocab):
    """`gpt2_train` with its layers stacked, under `lax.scan`."""

    def apply_blocks(x, blocks):
        return lax.scan(lambda x, p: (gpt2_block(x, p, heads), None), x, blocks)[0]

    params, *batch = gpt2_arguments(rand, rng, layers, batch, length, width, vocab)
    params["blocks"] = jax.tree.map(lambda *leaves: np.stack(leaves), *params["blocks"])
    return gpt2_step(apply_blocks), (params, *batch)


FURTHER = {name: WORKLOADS.pop(name) for name in list(WORKLOADS) if name not in _FIXED}
