"""Times the `attention` workload and its gradient beside PyTorch's fused call, on a GPU, and compares the results.

python benchmarks/fused_attention.py [BATCH,LENGTH,HEADS,DEPTH ...]

The two take turns, batch by batch, since a card at its power limit slows down as it warms.
"""

import argparse
import statistics
import sys
from functools import partial

import jax
import jax.numpy as jnp
import torch
from timing import seconds_per_call
from workloads import causal_attention

import hlocc

SHAPES = ["4,4096,16,128", "32,1024,16,128", "4,4096,16,64", "64,1024,12,64"]
BATCHES, BATCH_SECONDS = 5, 0.05
MAX_DIFFERENCE = 1e-2  # relative, between two results in bf16


def fused(*arrays):
    q, k, v = (x.transpose(1, 2) for x in arrays)
    return [torch.nn.functional.scaled_dot_product_attention(q, k, v, is_causal=True).transpose(1, 2)]


def fused_gradient(q, k, v, upstream):
    return torch.autograd.grad(fused(q, k, v), (q, k, v), upstream)


def gradient(q, k, v, upstream):
    return jax.vjp(causal_attention, q, k, v)[1](upstream)


def compare(shape, function, peer, count):
    """Prints one row, and gives whether the results agree."""
    tensors = [torch.randn(shape, dtype=torch.bfloat16, device="cuda") for _ in range(count)]
    arrays = [jax.ShapeDtypeStruct(shape, jnp.bfloat16)] * count
    executable = hlocc.compile(jax.jit(function).lower(*arrays))
    torch.cuda.synchronize()
    own = hlocc.compile(jax.jit(lambda *x: x).lower(*arrays))(*tensors)
    tensors = [x.requires_grad_(function is gradient) for x in tensors]
    pairs = zip(map(torch.from_dlpack, executable(*own)), peer(*tensors), strict=True)
    difference = max(((x.float() - y.float()).norm() / y.float().norm()).item() for x, y in pairs)

    batches = (
        partial(seconds_per_call, peer, tensors, wait=lambda _: torch.cuda.synchronize()),
        partial(seconds_per_call, executable, own, wait=lambda results: results[0].block_until_ready()),
    )
    calls = round(BATCH_SECONDS / batches[0](10))
    theirs, ours = map(statistics.median, zip(*([batch(calls) for batch in batches] for _ in range(BATCHES))))
    name = "With the gradient" if function is gradient else "Forward"
    times = f"{theirs * 1e3:.3g} | {ours * 1e3:.3g} ({theirs / ours:.2f}x)"
    print(f"| {' x '.join(map(str, shape))} | {name} | {times} | {difference:.0e} |", flush=True)
    return difference <= MAX_DIFFERENCE


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("shapes", nargs="*", default=SHAPES)
    shapes = [tuple(map(int, shape.split(","))) for shape in parser.parse_args().shapes]
    jax.config.update("jax_platforms", "cpu")
    print(
        "| Batch, length, heads, depth | Pass | PyTorch ms | hlocc ms | Difference |\n" + "| --- " * 5 + "|"
    )
    programs = (causal_attention, fused, 3), (gradient, fused_gradient, 4)
    agreed = [compare(shape, *program) for shape in shapes for program in programs]
    return not all(agreed)


if __name__ == "__main__":
    sys.exit(main())
