"""Running a function through the back end, and comparing with eager mode."""

import torch
from torch.utils._pytree import tree_leaves


def compiled(function, dynamic=None, **options):
    """Unless `options` say otherwise, it is an error to leave an op to eager mode."""
    return torch.compile(function, backend="hlocc", dynamic=dynamic, options={"allow_eager": False} | options)


def results_and_gradients(function, args, parameters=()):
    results = [x for x in tree_leaves(function(*args)) if torch.is_tensor(x)]
    leaves = [x for x in (*tree_leaves(args), *parameters) if torch.is_tensor(x) and x.requires_grad]
    outputs = [x for x in results if x.requires_grad]
    if not outputs:
        return results
    generator = torch.Generator().manual_seed(0)
    upstream = [torch.randn(x.shape, generator=generator).to(x) for x in outputs]
    return [*results, *torch.autograd.grad(outputs, leaves, upstream, materialize_grads=True)]


def assert_same(actual, expected, tolerance=2e-5):
    """Floats agree by relative L2 error. A result that is all rounding error is measured against the largest."""
    assert [(x.shape, x.dtype) for x in actual] == [(x.shape, x.dtype) for x in expected]
    floats = [x.detach().double().nan_to_num(0, 0, 0) for x in expected if x.is_floating_point()]
    floor = 1e-2 * max((x.norm() for x in floats), default=0)
    for number, (ours, theirs) in enumerate(zip(actual, expected)):
        if not theirs.is_floating_point():
            torch.testing.assert_close(ours, theirs)
            continue
        finite = theirs.isfinite()
        torch.testing.assert_close(ours[~finite], theirs[~finite], equal_nan=True)
        error, size = (ours.double() - theirs)[finite].norm(), theirs.double()[finite].norm()
        assert error <= tolerance * max(size, floor), f"result {number} is off by {error / size:.2g}"


def assert_matches_eager(function, *args, parameters=(), tolerance=2e-5, **options):
    parameters = list(function.parameters() if isinstance(function, torch.nn.Module) else parameters)
    expected = results_and_gradients(function, args, parameters)
    assert_same(results_and_gradients(compiled(function, **options), args, parameters), expected, tolerance)
