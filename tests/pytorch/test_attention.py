import pytest
import torch
import torch.nn.functional as F
from pytorch.comparing import assert_matches_eager, assert_same, compiled, results_and_gradients

from hlocc import driver
from hlocc.targets import parse_target

ROWS, KEYS = 24, 40
IN_CI = {"boolean mask", "bias", "grouped", "bf16"}


def inputs(device, heads=(2, 4), key_heads=(2, 4), depth=16, dtype=torch.float32):
    dims = (*heads, ROWS, 16), (*key_heads, KEYS, 16), (*key_heads, KEYS, depth)
    return [torch.randn(size, device=device, dtype=dtype, requires_grad=True) for size in dims]


def padding(device):
    """It hides every key from some rows."""
    mask = torch.rand(2, 1, ROWS, KEYS, device=device) < 0.7
    mask[0, :, :3] = False
    return mask


VARIANTS = {
    "causal": lambda d: (inputs(d), {"is_causal": True}),
    "boolean mask": lambda d: (inputs(d), {"attn_mask": padding(d), "scale": 0.3}),
    "bias": lambda d: (
        inputs(d),
        {"attn_mask": torch.randn(4, 1, KEYS, device=d).where(padding(d), -torch.inf)},
    ),
    "grouped": lambda d: (inputs(d, key_heads=(2, 2)), {"enable_gqa": True, "is_causal": True}),
    "other depth of values": lambda d: (inputs(d, (3,), (3,), depth=8), {}),
    "one matrix": lambda d: (inputs(d, (), ()), {}),
    "broadcast keys": lambda d: (inputs(d, (2, 2, 2), (1, 2, 1)), {}),
    "bf16": lambda d: (inputs(d, dtype=torch.bfloat16), {"is_causal": True}),
}


def forward_first(modules):
    return sorted(modules, key=lambda module: module.name == "backward")


def attention_ops(modules):
    target = parse_target("sm_90")
    optimized = (
        driver.Compilation(x, target, driver.resolve_options(target)).optimized
        for x in forward_first(modules)
    )
    wanted = ("attention", "attention-gradient", "matmul")
    return [[x.opcode for x in module.entry.instructions if x.opcode in wanted] for module in optimized]


FUSED = [["attention"], ["attention-gradient", "attention-gradient"]]


@pytest.mark.parametrize(
    "variant", [x if x in IN_CI else pytest.param(x, marks=pytest.mark.slow) for x in VARIANTS]
)
def test_each_variant_is_fused_in_both_directions(variant, device, modules):
    args, keywords = VARIANTS[variant](device)
    tolerance = 2e-2 if variant == "bf16" else 2e-5
    assert_matches_eager(
        lambda *x: F.scaled_dot_product_attention(*x, **keywords), *args, tolerance=tolerance
    )
    assert attention_ops(modules) == FUSED


@pytest.mark.parametrize(
    ("spelling", "is_grouped"),
    [
        ("interleaved", True),
        pytest.param("dynamic", True, marks=pytest.mark.slow),
        pytest.param("tiled", False, marks=pytest.mark.slow),
        pytest.param("read again", False, marks=pytest.mark.slow),
    ],
)
def test_repeated_keys_are_saved_once(spelling, is_grouped, device, modules):
    def attention(q, *shared):
        k, v = (x.repeat(1, 2, 1, 1) if spelling == "tiled" else x.repeat_interleave(2, 1) for x in shared)
        return F.scaled_dot_product_attention(
            q, k, v, is_causal=True
        ), k.sin() if spelling == "read again" else None

    q, k, v = inputs(device, (2, 6), (2, 3))
    assert_matches_eager(attention, q, k, v, dynamic=spelling == "dynamic")
    sizes = [parameter.shape.size for parameter in forward_first(modules)[1].entry.parameters]
    assert attention_ops(modules) == FUSED
    assert not is_grouped or 2 * k.numel() not in sizes


@pytest.mark.parametrize(
    "transform",
    ["gradient of each example", *(pytest.param(x, marks=pytest.mark.slow) for x in ("vmap", "jvp"))],
)
def test_under_a_function_transform(transform, device):
    def attention(x):
        x = x.transpose(1, 2)
        return F.scaled_dot_product_attention(x, x.sin(), x.cos(), is_causal=True)

    def pushed_forward(x):
        with torch.nn.attention.sdpa_kernel(torch.nn.attention.SDPBackend.MATH):  # eager mode's only choice
            return torch.func.jvp(attention, (x[0].clone(),), (x[1].clone(),))

    function = {
        "gradient of each example": torch.func.vmap(torch.func.grad(lambda x: attention(x).square().sum())),
        "vmap": torch.func.vmap(attention),
        "jvp": pushed_forward,
    }[transform]
    assert_matches_eager(function, torch.randn(3, 2, ROWS, 4, 16, device=device))


@pytest.mark.slow
def test_dynamic_sizes_that_are_expressions(device):
    def attention(image):
        x = (
            F.pad(F.avg_pool2d(image, 2).flatten(2), (1, 0))
            .mT.contiguous()
            .unflatten(2, (2, 8))
            .transpose(1, 2)
        )
        places = torch.arange(x.size(2), device=device)
        return F.scaled_dot_product_attention(x, x, x, places <= places[:, None])

    assert_matches_eager(
        attention, torch.randn(3, 16, 6, 10, device=device, requires_grad=True), dynamic=True
    )


def test_the_gradient_of_a_bias(device, modules):
    bias = torch.randn(4, ROWS, KEYS, device=device, requires_grad=True)
    assert_matches_eager(F.scaled_dot_product_attention, *inputs(device), bias)
    assert "matmul" not in attention_ops(modules)[1]


def test_keys_that_were_just_written_to_a_cache(device):
    def attention(q, k, v):
        cache = k.new_zeros(2, 2, 4, KEYS + 8, 16)
        keys, values = cache[0], cache[1]
        places = torch.arange(KEYS, device=device) + 3
        keys.index_copy_(2, places, k), values.index_copy_(2, places, v)
        return F.scaled_dot_product_attention(q, keys, values)

    assert_matches_eager(attention, *(x.detach() for x in inputs(device)))


def test_the_result_has_the_strides_of_eager_mode(device):
    def attention(*args):
        return F.scaled_dot_product_attention(*(x.transpose(1, 2) for x in args))

    args = [torch.randn(2, ROWS, 4, 16, device=device) for _ in range(3)]
    assert compiled(attention)(*args).stride() == attention(*args).stride()


@pytest.mark.parametrize("options", [{}, {"max_specializations": 0, "allow_eager": True}])
def test_dropout_drops_the_same_weights_in_both_directions(options, device, modules):
    def with_mask(q, k, v):
        return ((q @ k.mT / 4).softmax(-1) * kept / 0.75) @ v

    q, k, _ = inputs(device)
    identity = torch.eye(KEYS, device=device).repeat(2, 4, 1, 1).requires_grad_()
    ours = compiled(lambda *args: F.scaled_dot_product_attention(*args, dropout_p=0.25), **options)
    actual = results_and_gradients(ours, (q, k, identity))
    kept = actual[0] != 0
    assert_same(actual, results_and_gradients(with_mask, (q, k, identity)))
    assert kept.float().mean().item() == pytest.approx(0.75, abs=0.02)
    assert len(kept.flatten(0, 2).unique(dim=0)) == 2 * 4 * ROWS
    assert attention_ops(modules) == ([] if options else FUSED)


def test_a_mask_made_from_positions_skips_tiles_in_the_gradient(device, modules):
    def attention(q, k, v):
        rows, keys = torch.arange(ROWS, device=device)[:, None], torch.arange(KEYS, device=device)
        return F.scaled_dot_product_attention(q, k, v, (rows >= keys) & (rows < keys + 8))

    assert_matches_eager(attention, *inputs(device))
    target = parse_target("sm_90")
    backward = driver.Compilation(forward_first(modules)[1], target, driver.resolve_options(target)).optimized
    forms = [x.op.form for x in backward.entry.instructions if x.opcode == "attention-gradient"]
    assert [form.scores.skip is not None for form in forms] == [True, True]
