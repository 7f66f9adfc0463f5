"""What surrounds the ops: strides, aliases, mutation, sizes, errors and random numbers."""

import copy
import gc
import logging
import weakref

import pytest
import torch
import torch.nn.functional as F
from pytorch.comparing import assert_matches_eager, assert_same, compiled, results_and_gradients

from hlocc.errors import UnsupportedError, UsageError
from hlocc.pytorch import launch
from hlocc.pytorch.launch import Launcher
from hlocc.runtime import stages
from hlocc.runtime.loaded import LoadedProgram

LAYOUTS = {
    "permuted": lambda x: x.permute(2, 0, 1),
    "offset": lambda x: x.flatten()[1:61].view(3, 4, 5),
    "columns": lambda x: x[:, 1:3, 4:],
    "stepped": lambda x: x[::2, :, 1::3],
    "expanded": lambda x: x[:, :1].expand(4, 5, 8),
    "overlapping": lambda x: x[0].unfold(1, 3, 2),
    "empty": lambda x: x[:0],
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_any_strides(layout, device):
    x = LAYOUTS[layout](torch.randn(4, 6, 8, device=device)).requires_grad_()
    assert_matches_eager(lambda x: ((x * x).sum(1), x.sin()), x)
    assert compiled(torch.sin)(x).stride() == x.sin().stride() or not x.numel()


def test_an_offset_may_change_without_a_new_compile(device, modules):
    data, doubled = torch.randn(8, 12, device=device), compiled(lambda x: x * 2)
    for row, column in (0, 4), (4, 8), (1, 1), (0, 0):
        part = data[row : row + 4, column : column + 4]
        assert torch.equal(doubled(part), part * 2)
    assert len(modules) == 1


def test_channels_last_stays_so_without_transposes(device, modules):
    from hlocc import driver
    from hlocc.targets import parse_target

    layers = torch.nn.Conv2d(8, 16, 3), torch.nn.BatchNorm2d(16), torch.nn.ReLU(), torch.nn.Conv2d(16, 8, 3)
    model = torch.nn.Sequential(*layers).to(device, memory_format=torch.channels_last)
    x = torch.randn(5, 8, 9, 9, device=device).contiguous(memory_format=torch.channels_last)
    assert_matches_eager(model, x.requires_grad_())
    assert compiled(model)(x).is_contiguous(memory_format=torch.channels_last)
    target = parse_target("sm_90")
    for module in modules:
        optimized = driver.Compilation(module, target, driver.resolve_options(target)).optimized
        assert not [x for x in optimized.entry.instructions if x.opcode == "transpose" and x.dims[0] == 5]


@pytest.mark.parametrize("dynamic", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_contiguous_images_are_transposed_only_at_the_ends(dynamic, device, modules):
    from hlocc import driver
    from hlocc.targets import parse_target

    middle = torch.nn.GroupNorm(4, 16), torch.nn.SiLU(), torch.nn.Upsample(scale_factor=2)
    model = torch.nn.Sequential(torch.nn.Conv2d(8, 16, 3), *middle, torch.nn.Conv2d(16, 8, 3)).to(device)
    assert_matches_eager(model, torch.randn(5, 8, 9, 9, device=device), dynamic=dynamic)
    target = parse_target("sm_90")
    for module in modules:
        optimized = driver.Compilation(module, target, driver.resolve_options(target)).optimized
        moved = [x.dims for x in optimized.entry.instructions if x.opcode in ("transpose", "scatter")]
        assert not [dims for dims in moved if dims[0] == 5 and 16 in dims]


def test_results_alias_as_in_eager_mode(device):
    def function(x):
        y = x + 1
        return x.t(), y, y[1], x.clone()

    x = torch.zeros(3, 4, device=device)
    turned, whole, row, clone = compiled(function)(x)
    x += 5
    whole += 1
    assert [part.unique().tolist() for part in (turned, row, clone)] == [[5], [2], [0]]


@pytest.mark.parametrize("layout", ["permuted", "offset", "columns"])
def test_a_mutated_input(layout, device):
    def function(x, y):
        before = x * 2
        x[1].add_(y)
        x.mul_(3)
        return before, x + 1

    ours = torch.randn(4, 6, 8, device=device)
    theirs, y = ours.clone(), torch.ones((), device=device)
    assert_same(
        [*compiled(function)(LAYOUTS[layout](ours), y), ours], [*function(LAYOUTS[layout](theirs), y), theirs]
    )


def test_inputs_that_overlap_or_swap(device):
    def function(a, b, c, d):
        a.add_(1)
        old = c.clone()
        c.copy_(d)
        d.copy_(old)
        return a + b

    def run(function):
        data, c, d = (
            torch.arange(10.0, device=device),
            torch.zeros(4, device=device),
            torch.ones(4, device=device),
        )
        return [function(data[:6], data[2:8], c, d), data, c, d]

    assert_same(run(compiled(function)), run(function))


def test_a_view_of_a_mutated_input_that_outlives_a_piece(device):
    def function(x):
        turned = x.t()
        x.copy_(turned + torch.special.i0e(turned.sin()))

    ours = torch.randn(64, 64, device=device)
    theirs = ours.clone()
    compiled(function, allow_eager=True)(ours), function(theirs)
    assert_same([ours], [theirs])


def test_scratch_grows_only_where_that_lowers_the_peak():
    needs = [10, 20, 20, 100]
    assert stages._scratch_sizes(needs, held=[0, 0, -200, -200]) == [20, 20, 20, 100]
    assert stages._scratch_sizes(needs, held=[0, 0, 0, 0]) == [100] * 4


def test_scratch_that_grows_between_stages(device, monkeypatch):
    sizes, grown = [], Launcher._grown
    monkeypatch.setattr(Launcher, "_grown", lambda *args: sizes.append(args[2]) or grown(*args))
    monkeypatch.setattr(stages, "_scratch_sizes", lambda needs, held: needs)
    layers = [
        x for _ in range(4) for x in (torch.nn.Linear(16, 16), torch.nn.Tanh(), torch.nn.AvgPool2d((4, 1)))
    ]
    assert_matches_eager(torch.nn.Sequential(*layers).to(device), torch.randn(1, 1024, 16, device=device))
    assert len(sizes) > 2


@pytest.mark.parametrize(
    "make",
    [
        lambda p: torch.optim.AdamW(p, foreach=True),
        pytest.param(lambda p: torch.optim.Adam(p, foreach=False, amsgrad=True), marks=pytest.mark.slow),
        pytest.param(lambda p: torch.optim.SGD(p, 0.1, momentum=0.9, foreach=True), marks=pytest.mark.slow),
        pytest.param(lambda p: torch.optim.RMSprop(p, foreach=True), marks=pytest.mark.slow),
        pytest.param(lambda p: torch.optim.Adagrad(p, foreach=True), marks=pytest.mark.slow),
        pytest.param(lambda p: torch.optim.NAdam(p, foreach=True), marks=pytest.mark.slow),
    ],
)
def test_a_compiled_optimizer(make, device):
    def train(model, wrap):
        optimizer = make(list(model.parameters()))

        @wrap
        def step():
            torch.nn.utils.clip_grad_norm_(model.parameters(), 0.5, foreach=True)
            optimizer.step()

        for _ in range(3):
            optimizer.zero_grad()
            model(x).square().sum().backward()
            step()
        return list(model.parameters())

    model, x = torch.nn.Linear(4, 2, device=device), torch.randn(5, 4, device=device)
    assert_same(train(copy.deepcopy(model), compiled), train(model, lambda step: step))


def test_autocast(device):
    model = torch.nn.Sequential(torch.nn.Linear(16, 32), torch.nn.LayerNorm(32), torch.nn.Linear(32, 4)).to(
        device
    )
    with torch.autocast(device, torch.bfloat16):
        assert_matches_eager(model, torch.randn(8, 16, device=device), tolerance=2e-2)


def test_each_size_is_compiled_once_up_to_a_bound(device, modules, caplog):
    def function(x):
        return x.softmax(0).reshape(-1)[1:] * x.size(0)

    ours = compiled(function, dynamic=True, max_specializations=2, allow_eager=True)
    for rows in 3, 5, 3, 7, 5, 9:
        x = torch.randn(rows, 4, device=device, requires_grad=True)
        assert_same(*([y, *torch.autograd.grad(y.square().sum(), x)] for y in (ours(x), function(x))))
    assert len(modules) == 4
    assert caplog.text.count("max_specializations") == 1


def test_a_normalization_whose_two_passes_run_compiled_and_in_eager_mode(device):
    """Eager mode's kernels keep the statistics of a 16-bit input in other types than were traced."""
    norm = torch.nn.BatchNorm1d(6, device=device)
    ours = compiled(norm, dynamic=True, max_specializations=1, allow_eager=True)
    first, second = (torch.randn(n, 6, device=device).bfloat16().requires_grad_() for n in (9, 11))
    ours(first)
    actual, expected = (results_and_gradients(f, [second], [norm.weight]) for f in (ours, norm))
    assert_same(actual, expected, 2e-2)


def test_a_python_float_that_changes(device, modules):
    x, scaled = torch.ones(3, device=device), compiled(lambda x, factor: x * factor + 1)
    assert [scaled(x, factor)[0].item() for factor in (0.5, 1.5, 2.5, 3.5)] == [1.5, 2.5, 3.5, 4.5]
    assert len(modules) <= 2


def test_an_op_without_a_lowering_runs_between_pieces(device, modules, caplog):
    def function(x):
        return torch.special.i1(torch.special.i1(x.sin()) + 1).cos()

    x = torch.randn(5, device=device)
    with caplog.at_level(logging.WARNING):
        assert_matches_eager(function, x, allow_eager=True)
    assert len(modules) == 3
    assert [record.getMessage() for record in caplog.records if "hlocc" in record.name] == [
        "hlocc leaves aten.special_i1.default to eager mode, since hlocc has no lowering for it"
    ]
    with pytest.raises(UnsupportedError, match="special_i1"):
        compiled(function)(x)


def test_sizes_that_depend_on_data_and_control_flow(device):
    def function(x):
        chosen = (x * 2)[x > 0]
        return torch.cond(x.sum() > 0, torch.sin, torch.cos, (x + chosen.sum(),)) + 1

    x = torch.randn(9, device=device)
    with torch._dynamo.config.patch(capture_dynamic_output_shape_ops=True):
        assert_matches_eager(function, x, allow_eager=True)


def test_checkpointed_dropout_uses_one_mask(device):
    def function(x):
        return torch.utils.checkpoint.checkpoint(lambda x: F.dropout(x).sin(), x, use_reentrant=False)

    x = torch.ones(500, device=device, requires_grad=True)
    y = compiled(function, allow_eager=True)(x)
    assert torch.equal(torch.autograd.grad(y.sum(), x)[0] != 0, y != 0)


@pytest.mark.parametrize(
    "function",
    [
        lambda x, i: x[i],
        lambda x, i: x[-i - 1],
        lambda x, i: F.embedding(i, x),
        lambda x, i: x.index_put([i], x[0]),
        lambda x, i: x.scatter(0, i[:, None], 1.0),
        lambda x, i: F.cross_entropy(x[:2], i),
    ],
)
def test_an_index_out_of_range_is_an_error(function):
    x, ours = torch.randn(4, 4), compiled(function)
    assert_same([ours(x, torch.tensor([0, 3]))], [function(x, torch.tensor([0, 3]))])
    for wrong in 4, 2**32:
        with pytest.raises(
            (IndexError, RuntimeError), match=r"out of range .* size 4, in aten.* at .*test_calls.py"
        ):
            ours(x, torch.tensor([0, wrong]))


def test_integer_division(device):
    x, y = torch.cartesian_prod(*[torch.tensor([-7, -1, 2, 6, 2**40], device=device)] * 2).unbind(1)
    assert_matches_eager(
        lambda x, y: (x // y, x % y, x.fmod(y), x.div(y, rounding_mode="trunc"), x / y), x, y
    )
    with pytest.raises(RuntimeError, match="ZeroDivisionError"):
        compiled(lambda x: x // x)(torch.arange(3))


@pytest.mark.parametrize("ranks", [(2, 3), (2, 2), (3, 2), (3, 3)])
def test_grouped_products(ranks, device):
    x, y = (torch.randn([3, 32, 32][-rank:], device=device).bfloat16() for rank in ranks)
    ends = None if ranks == (3, 3) else torch.tensor([8, 8, 32], dtype=torch.int32, device=device)
    assert_matches_eager(lambda x, y: torch._grouped_mm(x, y.mT, ends), x, y, tolerance=1e-2)


def test_a_histogram_with_elements_on_its_edges(device):
    x = torch.cat([torch.arange(-2.0, 100), torch.tensor([torch.nan, torch.inf])]).to(device)
    assert_matches_eager(lambda x: [x.histc(n, 0, n) for n in (41, 47, 55, 97)], x, tolerance=0)


def test_nans_and_infinities(device):
    def function(x):
        pooled = F.max_pool1d(x, 2, 1, 1, return_indices=True)
        others = (
            x.relu(),
            x.sign(),
            x.clamp(-1, 1),
            x.softmax(1),
            x.cummax(1),
            x % 2,
            x // 2,
            x.bool(),
            x.var(1),
        )
        return x.max(1), x.argmin(1), x.sort(stable=True, descending=True), x.topk(2).values, pooled, others

    values = torch.tensor([torch.nan, -torch.nan, torch.inf, -torch.inf, 0.0, -0.0, 1.5], device=device)
    assert_matches_eager(function, torch.cartesian_prod(values, values, values))


def test_the_variance_of_many_short_floats_far_from_zero(device):
    x = (torch.randn(3, 20_000, device=device) * 4 + 300).bfloat16()
    x[1, 10_000], x[2] = 0, 300
    assert_matches_eager(lambda x: torch.var_mean(x.float(), 1)[0], x, tolerance=5e-3)


@pytest.mark.parametrize("largest", [torch.amax, torch.max, lambda x: torch.linalg.vector_norm(x, torch.inf)])
def test_the_gradient_of_a_maximum_finds_it_again(largest, device):
    """A product with two readers in the forward pass would have one in the backward pass, and join an FMA."""

    def function(a, b, c):
        product = a * b
        return sum(largest(row) for row in product + c) + product.sum()

    operands = (torch.randn(dims, device=device, requires_grad=True) for dims in ((12, 1), (50,), (50,)))
    assert_matches_eager(function, *operands)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_activations_of_every_short_float(dtype, device):
    x = torch.arange(-(1 << 15), 1 << 15, device=device).short().view(dtype)
    smooth, bounded = compiled(lambda x: (F.gelu(x), x.tanh()))(x)
    wide, limits = x.double(), torch.finfo(dtype)
    exact = wide * torch.special.erfc(-wide * 0.5**0.5) / 2
    torch.testing.assert_close(smooth, exact.to(dtype), rtol=limits.eps, atol=1e-7, equal_nan=True)
    torch.testing.assert_close(bounded, wide.tanh().to(dtype), rtol=limits.eps, atol=1e-7, equal_nan=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kernel", "stride", "padding"), [(1280, 1280, 0), ((12, 2), 3, 1), (5, (9, 2), 2), (2, 3, 0)]
)
def test_averages_over_disjoint_or_oversized_windows(kernel, stride, padding, device):
    x = torch.randn(2, 3, 9, 11, device=device, requires_grad=True)
    assert_matches_eager(lambda x: F.avg_pool2d(x, kernel, stride, padding, ceil_mode=True), x)


def test_a_relu_between_a_batch_norm_and_a_pool_is_not_saved(device, modules):
    layers = torch.nn.BatchNorm2d(4, device=device), torch.nn.ReLU(), torch.nn.MaxPool2d(3, 2, 1)
    torch.nn.init.normal_(layers[0].weight), torch.nn.init.normal_(layers[0].bias)
    x = torch.randn(3, 4, 10, 10, device=device, requires_grad=True)
    assert_matches_eager(torch.nn.Sequential(*layers), x)
    [forward] = [module for module in modules if module.name == "forward"]
    assert all(result.shape.size < x.numel() for result in forward.entry.results)


def test_random_numbers_follow_the_generator(device):
    def draw(x):
        return F.dropout(x, 0.25), torch.rand_like(x), torch.rand_like(x), torch.randn_like(x)

    x, ours = torch.ones(20_000, device=device, requires_grad=True), compiled(draw)
    torch.manual_seed(1)
    first, second = ours(x), ours(x)
    torch.manual_seed(1)
    assert all(map(torch.equal, ours(x), first))
    assert not any(map(torch.equal, first, second))
    dropped, uniform, other, normal = first
    assert torch.equal(torch.autograd.grad(dropped.sum(), x)[0], dropped)
    moments = [(dropped == 0).float().mean(), uniform.mean(), uniform.var(), normal.mean(), normal.var()]
    correlation = torch.corrcoef(torch.stack([uniform, other]))[0, 1]
    assert [y.item() for y in (*moments, correlation)] == pytest.approx(
        [0.25, 0.5, 1 / 12, 0, 1, 0], abs=0.03
    )


@pytest.mark.slow
@pytest.mark.parametrize("replacement", [False, True])
def test_samples_follow_their_weights(replacement, device):
    weights = torch.tensor([0, 1, 0, 2, 7, 0.0], device=device)
    draw = compiled(lambda x: torch.multinomial(x, 3, replacement))
    drawn = draw(weights.repeat(10_000, 1))
    assert (drawn[:, 0].bincount(minlength=6) / len(drawn)).tolist() == pytest.approx(
        (weights / 10).tolist(), abs=0.02
    )
    assert weights[drawn].all()
    assert (drawn.sort().values.diff() > 0).all() != replacement


def test_activations_are_freed_during_the_backward_pass(device, monkeypatch):
    saved, alive, queue = [], [], stages.StagedProgram.queue

    def counting(*args):
        alive.append(sum(reference() is not None for reference in saved))
        queue(*args)

    def pack(x):
        saved.append(weakref.ref(x.untyped_storage()))
        return x

    layers = [layer for _ in range(4) for layer in (torch.nn.Linear(640, 640), torch.nn.ReLU())]
    model, x = torch.nn.Sequential(*layers).to(device), torch.randn(640, 640, device=device)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda x: x):
        loss = compiled(model)(x).sum()
    gc.collect()
    monkeypatch.setattr(stages.StagedProgram, "queue", counting)
    gradients = torch.autograd.grad(loss, list(model.parameters()))
    assert alive[-1] < alive[0]
    assert_same(gradients, torch.autograd.grad(model(x).sum(), list(model.parameters())), 1e-3)


@pytest.mark.parametrize("holder", [None, "graph", "hook", "numpy"])
def test_the_gradient_of_logits_overwrites_them_unless_they_are_held(holder, device, monkeypatch):
    if holder == "numpy" and device != "cpu":
        pytest.skip("NumPy has no memory on a GPU")
    held, in_place, take_over = [], [], launch.take_over

    def watching(given, number):
        before = given[number].data_ptr()
        in_place.append((after := take_over(given, number)) == before)
        return after

    def pack(x):
        if holder == "hook":
            held.append((x.detach(), x.detach().clone()))
        if holder == "numpy":
            held.append((x.detach().numpy().copy(), x.detach().clone()))
            return lambda kept=held[-1][0]: torch.from_numpy(kept)
        return lambda: x

    def function(weight):
        return F.cross_entropy(x @ weight, labels)

    monkeypatch.setattr(launch, "take_over", watching)
    x, labels = torch.randn(1024, 8, device=device), torch.randint(1024, [1024], device=device)
    weight = torch.randn(8, 1024, device=device, requires_grad=True)
    with torch.autograd.graph.saved_tensors_hooks(pack, lambda unpack: unpack()):
        loss = compiled(function)(weight)
    expected = torch.autograd.grad(function(weight), weight)
    for is_kept in [True, False] if holder == "graph" else [False]:
        assert_same(torch.autograd.grad(loss, weight, retain_graph=is_kept), expected)
    assert in_place == {None: [True], "graph": [False, True]}.get(holder, [False])
    assert all(torch.equal(torch.as_tensor(now), before) for now, before in held)


@pytest.mark.parametrize(
    ("keywords", "message"),
    [
        ({"mode": "fast"}, "no mode 'fast'"),
        ({"options": {"triton.cudagraphs": True}}, "no option 'triton.cudagraphs'"),
        ({"options": {"max_specializations": "8"}}, "must be of type int"),
    ],
)
def test_wrong_options_are_named(keywords, message):
    with pytest.raises(torch._dynamo.exc.BackendCompilerFailed, match=message) as caught:
        torch.compile(torch.sin, backend="hlocc", **keywords)(torch.ones(2))
    assert isinstance(caught.value.inner_exception, UsageError)


def test_cpu_tensors_on_the_amd_emulator(monkeypatch):
    ran, run = [], LoadedProgram.__call__
    monkeypatch.setattr(
        LoadedProgram, "__call__", lambda *args: ran.append(args[0].device.name) or run(*args)
    )
    monkeypatch.setenv("HLOCC_TARGET", "gfx942")
    monkeypatch.setenv("HLOCC_DEVICE", "emulator")
    model = torch.nn.Sequential(torch.nn.Embedding(9, 8), torch.nn.BatchNorm1d(8), torch.nn.GELU())
    twin, tokens = copy.deepcopy(model), torch.tensor([1, 8, 3, 1])
    assert_matches_eager(model, tokens)
    twin(tokens), twin(tokens)
    assert_same(list(model.buffers()), list(twin.buffers()))
    assert ran == ["the emulator (gfx942)"] * 2


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_side_streams_and_a_callers_graph():
    model = (
        torch.nn.Sequential(*[torch.nn.Linear(256, 256), torch.nn.Tanh()] * 4).cuda().requires_grad_(False)
    )
    ours, x, graph = compiled(model), torch.randn(64, 256, device="cuda"), torch.cuda.CUDAGraph()
    torch.cuda.synchronize()
    with torch.cuda.stream(torch.cuda.Stream()):
        for _ in range(5):
            torch.cuda._sleep(10**7)
            assert_same([ours(x.normal_())], [model(x)])
    with torch.cuda.graph(graph):
        y = ours(x)
    x.normal_()
    graph.replay()
    assert_same([y], [model(x)])
