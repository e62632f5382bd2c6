"""`torch.compile(backend="graphc")` against eager PyTorch."""

import copy
import gc as collector
import subprocess
import sys
import warnings
import weakref
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
import torch.nn.functional as F
from torch import nn
from torch.testing import assert_close

import graphc as gc
from graphc.pytorch.arrays import as_array
from graphc.pytorch.weights import WeightedRunner
from graphc.runtime.compilation import Compilation


class Counting:
    """The programs that are made from now on."""

    def __init__(self):
        self._before = gc.pytorch.programs()

    @property
    def programs(self):
        return [program for program in gc.pytorch.programs() if program not in self._before]


def mlp():
    return nn.Sequential(nn.Linear(24, 32), nn.GELU(), nn.LayerNorm(32), nn.Linear(32, 16))


def test_the_entry_point_needs_no_import_of_graphc():
    script = (
        "import sys, torch; f = torch.compile(lambda x: x.exp() * 2, backend='graphc'); "
        "print(f(torch.zeros(2)).tolist(), len(sys.modules['graphc.pytorch'].programs()))"
    )
    assert subprocess.check_output([sys.executable, "-c", script], text=True).strip() == "[2.0, 2.0] 1"


def test_one_compile_serves_every_size(compiled, device):
    model, made = nn.TransformerEncoderLayer(16, 2, 32, dropout=0, batch_first=True), Counting()
    fast = compiled(model, dynamic=True, device=device)
    with torch.no_grad():
        for shape in [(3, 5, 16), (2, 9, 16), (7, 4, 16)]:
            x = torch.randn(shape)
            assert_close(fast(x), model(x))
    assert [program.device.partition(":")[0] for program in made.programs] == [device]


def assert_same_gradients(model, fast, twin, *inputs):
    for own in (model, twin):
        own.zero_grad()
    results = [fast(*inputs), twin(*inputs)]
    weights = torch.randn_like(results[0])
    for result in results:
        (result * weights).sum().backward()
    assert_close(*results, rtol=1e-4, atol=1e-4)
    gradients = [{name: x.grad for name, x in own.named_parameters()} for own in (model, twin)]
    assert_close(*gradients, rtol=1e-3, atol=1e-4)
    assert_close(dict(model.named_buffers()), dict(twin.named_buffers()))


def convolutional():
    return nn.Sequential(
        nn.Conv2d(3, 8, 3, 2, 1),
        nn.BatchNorm2d(8),
        nn.ReLU(),
        nn.MaxPool2d(3, 2, 1),
        nn.Conv2d(8, 8, 3, padding=1, groups=8),
        nn.GroupNorm(2, 8),
        nn.ConvTranspose2d(8, 4, 2, 2),
        nn.AvgPool2d(2),
        nn.AdaptiveAvgPool2d(2),
    )


@pytest.mark.parametrize(
    ("make", "shapes"),
    [
        (lambda: nn.TransformerEncoderLayer(16, 2, 32, 0, batch_first=True), [(3, 5, 16), (4, 9, 16)]),
        (convolutional, [(2, 3, 20, 18), (4, 3, 20, 18)]),
    ],
)
def test_training_gives_pytorchs_gradients_and_statistics(compiled, make, shapes):
    model, made = make(), Counting()
    twin, fast = copy.deepcopy(model), compiled(model, dynamic=True)
    optimizers = [torch.optim.SGD(own.parameters(), 0.01) for own in (model, twin)]
    for shape in shapes * 2:
        assert_same_gradients(model, fast, twin, torch.randn(shape))
        for optimizer in optimizers:
            optimizer.step()
    assert len(made.programs) == 2  # forward and backward


@pytest.mark.parametrize("causal", [False, True])
@pytest.mark.parametrize("mask", [None, "bool", "float"])
def test_attention_and_its_gradient_are_tiled(compiled, causal, mask):
    def attend(q, k, v, mask):
        return F.scaled_dot_product_attention(
            q, k, v, mask, is_causal=causal and mask is None, enable_gqa=True
        )

    tensors = [
        torch.randn(2, heads, count, 8, requires_grad=True) for heads, count in ((4, 5), (2, 7), (2, 7))
    ]
    mask = {None: None, "bool": torch.rand(2, 1, 5, 7) > 0.8, "float": torch.randn(5, 7)}[mask]
    made, weights = Counting(), torch.randn(2, 4, 5, 8)
    results = [function(*tensors, mask) for function in (compiled(attend), attend)]
    assert_close(*results)
    assert_close(*(torch.autograd.grad(result, tensors, weights) for result in results))
    assert ["attention_gradient" in program.explain() for program in made.programs] == [False, True]


def test_tensors_are_read_where_they_lie(compiled, monkeypatch):
    seen, call = [], WeightedRunner.run

    def noting(runner, weights, values, fetch):
        seen.extend([*values.values(), *(results := call(runner, weights, values, fetch))])
        return results

    monkeypatch.setattr(WeightedRunner, "run", noting)
    x = torch.randn(2, 3, 4, 5).contiguous(memory_format=torch.channels_last)
    y = compiled(lambda x: x * 2)(x)
    assert [array.ctypes.data for array in seen] == [x.data_ptr(), y.data_ptr()]
    assert y.stride() == x.stride()
    x.resize_(500)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64, torch.uint8, torch.bool])
def test_every_dtype_goes_in_and_out(compiled, dtype):
    x = (torch.rand(3, 4) * 3).to(dtype)
    assert_close(compiled(lambda x: x * x + x)(x), x * x + x)


@pytest.mark.parametrize(
    "view",
    [
        lambda x: x[:, ::2],
        lambda x: x.T,
        lambda x: x[:1].expand(3, 6),
        lambda x: x[1:, 2],
        lambda x: x[:0],
        lambda x: x[2, 3],
    ],
)
def test_an_input_may_have_any_strides(compiled, view):
    x = view(torch.randn(4, 6))
    assert_close(compiled(lambda x: x.sin() + 1)(x), x.sin() + 1)


def test_results_share_memory_and_have_strides_as_in_eager(compiled):
    def function(x):
        y = x.T * 2
        return x[1:], y, y[0], (x + 1).T, (x + 2)[:, :1].expand(3, 5)

    x = torch.randn(3, 4)
    found, expected = compiled(function)(x), function(x)
    assert_close(found, expected)
    assert [y.stride() for y in found] == [y.stride() for y in expected]
    assert (found[0].data_ptr(), found[1].data_ptr()) == (x[1].data_ptr(), found[2].data_ptr())


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_an_op_in_pytorch_finds_the_memory_around_a_view(compiled):
    def function(x):
        return (x * 2)[2:].as_strided((2, 2), (1, 1), 0) + 1

    assert_close(compiled(function, strict=False)(torch.arange(6.0)), function(torch.arange(6.0)))


def test_views_of_results_may_need_other_results_sizes(compiled):
    def function(x):
        y, kept = x.flatten() * 2, x[x > 0]
        return y, y.view(x.shape[1], -1)[1:], y.expand(kept.shape[0], -1)

    fast = compiled(function, dynamic=True)
    for x in (torch.randn(3, 4), torch.randn(5, 2)):
        assert_close(fast(x), function(x))


def test_equal_results_and_copies_of_inputs_are_tensors_of_their_own(compiled):
    x = torch.ones(3)
    results = [x, *compiled(lambda x: (x.clone(), x * 1, x + 1, x + 1, x.new_zeros(3), x.new_zeros(3)))(x)]
    assert len({y.data_ptr() for y in results}) == len(results)


def test_writes_to_inputs_and_to_results_work(compiled):
    def function(x, w):
        x[1:].mul_(2)
        return (x * w).T

    x, w = torch.ones(3, 2), torch.ones(2, requires_grad=True)
    compiled(function)(x, w).add_(1).sum().backward()
    assert (x[:, 0].tolist(), w.grad.tolist()) == ([1, 2, 2], [5, 5])


@pytest.fixture
def packings(monkeypatch):
    """The weights that have been packed, by their contents."""
    found, derive = [], Compilation._derive

    def noting(self, sources, threads):
        found.extend([sources[0].shape] * (self.recipe not in sources[0].derived))
        return derive(self, sources, threads)

    monkeypatch.setattr(Compilation, "_derive", noting)
    return found


@pytest.mark.parametrize(
    "change",
    [
        lambda layer: layer.weight.mul_(2),
        lambda layer: layer.weight[3, 5].add_(1),
        lambda layer: layer.weight.data.mul_(2),
        lambda layer: setattr(layer.weight, "data", torch.randn(32, 24)),
        lambda layer: setattr(layer, "weight", nn.Parameter(torch.randn(32, 24))),
        lambda layer: layer.load_state_dict(nn.Linear(24, 32).state_dict()),
    ],
)
@torch.no_grad()
def test_a_weight_is_packed_once_and_again_when_it_changes(compiled, packings, change):
    model, x = mlp(), torch.randn(5, 24)
    fast = compiled(model)
    for _ in range(3):
        assert_close(fast(x), model(x))
    assert sorted(packings) == [(16, 32), (32, 24)]
    change(model[0])
    model[3].bias.data[2] += 1
    for _ in range(3):
        assert_close(fast(x), model(x))
    assert packings[2:] == [(32, 24)]


def test_a_fused_optimizers_write_to_a_few_values_is_seen(compiled):
    model, x = mlp(), torch.randn(5, 24)
    fast, optimizer = torch.no_grad()(compiled(model)), torch.optim.SGD(model.parameters(), 1, fused=True)
    fast(x)
    model[0].weight[3, 5].backward()
    optimizer.step()
    assert_close(fast(x), model(x))


@torch.inference_mode()
def test_a_weight_that_the_graph_writes_is_never_packed(compiled):
    def function(layer, x):
        y = layer(x)
        layer.weight[3, 5] += 1
        return y

    layer, x = nn.Linear(24, 32), torch.randn(5, 24)
    fast, twin = compiled(lambda x: function(layer, x)), copy.deepcopy(layer)
    for _ in range(2):
        assert_close(fast(x), function(twin, x))


@torch.no_grad()
def test_without_packing_every_write_is_seen(compiled, packings):
    model, x = mlp(), torch.randn(5, 24)
    fast = compiled(model, pack_weights=False)
    fast(x)
    model[0].weight.data[3, 5] += 1
    assert_close(fast(x), model(x))
    assert not packings


def test_weights_that_inference_mode_made_work(compiled):
    with torch.inference_mode():
        model, x = mlp(), torch.randn(5, 24)
        fast = compiled(model)
        fast(x)
        model[0].weight.mul_(2)
        assert_close(fast(x), model(x))


@torch.inference_mode()
def test_a_buffer_is_never_packed(compiled, packings):
    model, x = nn.Linear(24, 32), torch.randn(5, 32)
    model.register_buffer("keys", torch.randn(32, 24))
    fast = compiled(lambda x: model(x @ model.keys))
    fast(x)
    model.keys[3, 5] += 1  # in this mode, PyTorch records no write
    assert_close(fast(x), model(x @ model.keys))
    assert packings == [(32, 24)]


def test_modules_of_one_class_share_a_program_but_not_their_weights(compiled, packings):
    models, x, made = [mlp(), mlp()], torch.randn(5, 24), Counting()
    call = compiled(lambda model: model(x))

    @torch.no_grad()
    def check(model):
        for _ in range(50):
            assert_close(call(model), model(x))

    check(models[0])
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(check, models))
    assert (len(made.programs), len(packings)) == (1, 4)


def test_a_dropped_module_frees_its_weights(compiled):
    model = mlp()
    with torch.no_grad():
        compiled(model)(torch.randn(5, 24))
    memory = [weakref.ref(x.untyped_storage()) for x in model.parameters()]
    del model
    collector.collect()
    assert [x() is None for x in memory] == [True] * 6


def with_missing_ops(x):
    y = torch.linalg.eigvalsh(x @ x.T + 1).exp()[:, None]
    return torch.linalg.eigvalsh(x * y + (x * y).T) * 2


def test_a_missing_op_runs_in_pytorch_with_one_warning():
    fast, made = torch.compile(with_missing_ops, backend=gc.pytorch.backend), Counting()
    with warnings.catch_warnings(record=True, action="always") as caught:
        for size in (3, 4, 5):
            x = torch.rand(size, size) / 4
            assert_close(fast(x), with_missing_ops(x), rtol=1e-4, atol=1e-3)
    (message,) = [str(item.message) for item in caught if "PyTorch" in str(item.message)]
    assert "aten._linalg_eigh runs in PyTorch" in message
    assert "test_backend.py" in message
    assert len(made.programs) == 6  # around the two calls, at the first size and then for all


def test_strict_raises_for_every_missing_op(compiled):
    with pytest.raises(
        RuntimeError, match=r"(?s)strict is set.*_linalg_eigh.*test_backend.py.*graphc takes no float8"
    ):
        compiled(lambda x: with_missing_ops(x).to(torch.float8_e4m3fn))(torch.rand(3, 3))


def test_an_unknown_option_is_named(compiled):
    with pytest.raises(RuntimeError, match="no option 'strikt'"):
        compiled(lambda x: x + 1, strikt=True)(torch.ones(1))


@pytest.mark.filterwarnings("ignore:.*runs in PyTorch")
def test_a_custom_op_runs_between_programs_with_its_gradient(compiled):
    @torch.library.custom_op("graphc_tests::twice", mutates_args=())
    def twice(x: torch.Tensor) -> torch.Tensor:
        return torch.from_numpy(as_array(x) * 2)

    twice.register_fake(torch.empty_like)
    twice.register_autograd(lambda context, g: twice(g))
    x = torch.randn(3, 4, requires_grad=True)
    compiled(lambda x: twice(x.sin().T).T.square(), strict=False)(x).sum().backward()
    assert_close(x.grad, 8 * x.sin() * x.cos())


def test_numbers_may_change_without_a_compile(compiled):
    def function(x, shift, factor):
        return x[:, 1:] * factor + shift + x.shape[0] ** -0.5 + int(x.shape[1] * 0.3)

    fast, made = compiled(function, dynamic=True), Counting()
    for shape, shift, factor in [((3, 4), 5, 0.5), ((6, 11), -7, 1.25)]:
        x = torch.randn(shape)
        assert_close(fast(x, shift, factor), function(x, shift, factor))
    assert len(made.programs) == 1


def test_sizes_from_data_loops_and_branches(compiled):
    def function(x):
        kept = x[x > 0]
        chosen = torch.cond(kept.sum() > 2, torch.sin, torch.cos, (x,))
        (grown,) = torch.while_loop(lambda y: y.sum() < 50, lambda y: (y * 2,), (x.abs(),))
        return kept * 2, chosen, grown, torch.zeros((x > 0).sum().item()), x.max().item()

    fast = compiled(function)
    for x in (torch.tensor([1.0, -2, 3]), torch.tensor([-1.0, -2, 0.5])):
        assert_close(fast(x), function(x))


def test_a_bad_index_or_assertion_is_an_error(compiled):
    with pytest.raises(IndexError, match=r"index 7 is out of range.*test_backend.py"):
        compiled(lambda ids, table: F.embedding(ids, table))(torch.tensor([1, 7]), torch.ones(4, 2))
    checking = compiled(lambda x: torch._assert_async(x.sum() > 0, "not positive") or x + 1)
    assert checking(torch.ones(2)).tolist() == [2, 2]
    with pytest.raises(IndexError, match="not positive"):
        checking(-torch.ones(2))


def test_dropout_follows_pytorchs_seed_and_its_gradient_has_the_same_mask(compiled):
    fast, x = compiled(lambda x: F.dropout(x, 0.25)), torch.ones(4000, requires_grad=True)
    draws = []
    for seed in (1, None, 1):
        torch.manual_seed(seed) if seed else None
        draws.append(fast(x))
    assert torch.equal(draws[0], draws[2])
    assert not torch.equal(draws[0], draws[1])
    assert abs((draws[0] == 0).float().mean() - 0.25) < 0.03
    assert_close(torch.autograd.grad(draws[1].sum(), x)[0], draws[1])


def test_autocast(compiled):
    model, x = mlp(), torch.randn(5, 24)
    with torch.autocast("cpu", torch.bfloat16):
        assert_close(compiled(model)(x), model(x), rtol=0.05, atol=0.05)
