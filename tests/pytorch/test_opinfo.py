"""PyTorch's OpInfo samples against eager mode.

CI takes a fixed choice of ops, and `--slow` all. As a script it prints a line for each op that fails or is not lowered:

    python tests/pytorch/test_opinfo.py [--samples N] [--dtypes float32,int64] [--shard I/N] [--gradients] [REGEX]
"""

import argparse
import collections
import random
import re
import warnings
import zlib

import pytest
import torch
from torch._functorch.aot_autograd import aot_function
from torch.testing._internal.common_methods_invocations import op_db
from torch.utils._pytree import tree_flatten, tree_leaves, tree_map_only, tree_unflatten

from hlocc.errors import UnsupportedError
from hlocc.pytorch.decompositions import decomposing_before_autograd, decompositions
from hlocc.pytorch.execution import CompiledGraph
from hlocc.pytorch.graph import from_fx
from hlocc.pytorch.partition import partition
from hlocc.pytorch.settings import Settings

DTYPES = ("float32", "bfloat16", "int64")
OPS = {op.full_name: op for op in op_db}
# Their values are undefined or random, so only shapes, strides and types are compared.
ARBITRARY = re.compile(
    r"empty|rand|normal|uniform|bernoulli|dropout|cauchy|exponential|geometric|multinomial|rrelu|resize|lowrank"
)
# The order of equal elements is unspecified, so their positions are not compared, and their gradients only in sum.
VALUES_ONLY = {"topk", "kthvalue", "msort", "median", "nanmedian"}
MULTI_HEAD_DROPOUT = 9  # its place among the arguments
IN_CI = """
    add div.floor_rounding remainder pow clamp lt where sum var argmax max.reduction_with_dim cumsum sort topk gather
    scatter_reduce.mean index_put __getitem__ as_strided slice_scatter cat diagonal addmm nn.functional.conv2d
    nn.functional.conv_transpose1d nn.functional.max_pool2d nn.functional.avg_pool2d nn.functional.adaptive_avg_pool2d
    nn.functional.embedding_bag nn.functional.cross_entropy nn.functional.group_norm searchsorted fft.rfft
""".split()


class NotTraced(Exception):
    """PyTorch itself cannot run or trace the sample, so no back end sees it."""


def compiled(function):
    def compiler(module, _):
        return CompiledGraph(from_fx(module, "sample"), Settings(allow_eager=False))

    return aot_function(
        function,
        compiler,
        partition_fn=partition,
        decompositions=decompositions(),
        keep_inference_input_mutations=True,
    )


def outcome(function, tensors, gradients):
    """The results, and the gradients of a fixed random combination of them."""
    results = [x for x in tree_leaves(function(*tensors)) if isinstance(x, torch.Tensor)]
    differentiable = [x for x in results if x.requires_grad]
    if gradients and differentiable:
        generator = torch.Generator().manual_seed(0)
        upstream = [torch.randn(x.shape, generator=generator).to(x) for x in differentiable]
        inputs = [x for x in tensors if x.requires_grad]
        results += torch.autograd.grad(differentiable, inputs, upstream, materialize_grads=True)
    return [x.detach() for x in results]


def check_sample(op, sample, gradients):
    flat, structure = tree_flatten((sample.input, sample.args, sample.kwargs))
    tensors = [x for x in flat if isinstance(x, torch.Tensor)]
    is_arbitrary = ARBITRARY.search(op.name) or sample.kwargs.get("dropout_p")
    if op.name == "nn.functional.multi_head_attention_forward":
        is_arbitrary = sample.args[MULTI_HEAD_DROPOUT]

    def function(*given):
        given = iter(given)
        first, args, kwargs = tree_unflatten(
            [next(given) if torch.is_tensor(x) else x for x in flat], structure
        )
        results = op(first, *args, **kwargs)
        return [x for x in tree_leaves(results) if torch.is_tensor(x)][
            : 1 if op.name in VALUES_ONLY else None
        ]

    try:
        expected = outcome(function, tensors, gradients)
    except Exception as error:
        raise NotTraced from error
    try:
        with decomposing_before_autograd():
            actual = outcome(compiled(function), tensors, gradients)
    except UnsupportedError:
        raise
    except Exception as error:
        try:
            outcome(aot_function(function, lambda module, _: module), tensors, gradients)
        except Exception:
            raise NotTraced from error
        raise
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    if op.name in VALUES_ONLY and gradients:
        actual[-1], expected[-1] = (summed_over_ties(x[-1], sample.input) for x in (actual, expected))
    for number, (ours, theirs) in enumerate(zip([] if is_arbitrary else actual, expected)):
        try:
            assert_close(ours, theirs)
        except AssertionError:
            if not theirs.is_floating_point():
                raise
            # Eager mode rounds between its steps, so a result may differ from it by being the more exact.
            wide = tree_map_only(torch.Tensor, lambda x: x.double() if x.is_floating_point() else x, tensors)
            exact = outcome(function, wide, gradients)[number]
            if not (ours - exact).nan_to_num().norm() <= 2 * (theirs - exact).nan_to_num().norm() < torch.inf:
                raise
            torch.testing.assert_close(ours.isfinite(), theirs.isfinite())


def summed_over_ties(gradient, x):
    distinct, places = x.detach().flatten().double().unique(return_inverse=True)
    return torch.zeros_like(distinct).index_add(0, places, gradient.flatten().double())


def assert_close(ours, theirs):
    """Floats agree to a few roundings of the largest finite element, and all else exactly."""
    if not (theirs.is_floating_point() or theirs.is_complex()) or not theirs.numel():
        return torch.testing.assert_close(ours, theirs)
    tolerance = 2e-2 if theirs.dtype.itemsize == 2 else 2e-5
    typical = theirs.abs().double().nan_to_num(0, 0, 0).mean().item()
    torch.testing.assert_close(ours, theirs, rtol=tolerance, atol=tolerance * typical, equal_nan=True)


def check_op(name, dtype, count, gradients, device):
    """Yields the verdict on each of up to `count` samples: None, or the exception."""
    op, dtype = OPS[name], getattr(torch, dtype)
    if not op.supports_dtype(dtype, device):
        return
    gradients = gradients and op.supports_autograd and dtype in op.supported_backward_dtypes(device)
    torch.manual_seed(0)
    samples = list(op.sample_inputs(device, dtype, requires_grad=gradients))
    for sample in random.Random(f"{name} {dtype}").sample(samples, min(count, len(samples))):
        try:
            yield sample, check_sample(op, sample, gradients)
        except Exception as error:
            yield sample, error


@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("name", IN_CI)
def test_chosen_ops(name, device):
    """One sample of each type, with gradients in f32."""
    for dtype in filter(lambda dtype: OPS[name].supports_dtype(getattr(torch, dtype), device), DTYPES):
        verdicts = (error for _, error in check_op(name, dtype, 8, dtype == "float32", device))
        if error := next(error for error in verdicts if not isinstance(error, NotTraced)):
            raise error


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore")
@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("name", OPS)
def test_every_op(name, dtype, device):
    for sample, error in check_op(name, dtype, 8, False, device):
        if error and not isinstance(error, NotTraced | UnsupportedError):
            raise AssertionError(sample.summary()) from error


def main():
    parser = argparse.ArgumentParser()
    parser.add_argument("pattern", nargs="?", default="")
    parser.add_argument("--samples", type=int, default=8)
    parser.add_argument("--dtypes", default=",".join(DTYPES))
    parser.add_argument("--shard", default="0/1")
    parser.add_argument("--gradients", action="store_true")
    parser.add_argument("--device", default="cpu")
    options = parser.parse_args()
    warnings.simplefilter("ignore")
    shard, shards = map(int, options.shard.split("/"))
    totals = collections.Counter()
    for name in OPS:
        if not re.search(options.pattern, name) or zlib.crc32(name.encode()) % shards != shard:
            continue
        said = set()
        for dtype in options.dtypes.split(","):
            for sample, error in check_op(name, dtype, options.samples, options.gradients, options.device):
                kind = {type(None): "agrees", NotTraced: "not traced", UnsupportedError: "eager"}.get(
                    type(error), "FAILS"
                )
                totals[kind] += 1
                if kind == "eager" and kind not in said:
                    print(kind, name, error, flush=True)
                elif kind == "FAILS" and dtype not in said:
                    print(
                        kind,
                        name,
                        dtype,
                        sample.summary()[:400],
                        " ".join(repr(error).split())[:300],
                        flush=True,
                    )
                said.add(dtype if kind == "FAILS" else kind)
    print(dict(totals))


if __name__ == "__main__":
    main()
