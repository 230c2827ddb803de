"""Each Triton kernel against the torch reference, on a GPU or in Triton's interpreter. test_triton.py runs these."""

import math
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from mcore_rl.bridges.architecture import Indexer
from mcore_rl.kernels import (
    convolution,
    decay,
    latent,
    norm,
    rotary,
    softmax,
    sparse_attention,
    squared_relu,
    state_space,
    swiglu,
)
from mcore_rl.kernels.sections import sections
from mcore_rl.kernels.segments import Segments
from mcore_rl.kernels.triton import convolution as fast_convolution
from mcore_rl.kernels.triton import fp8, fused_softmax, indexer
from mcore_rl.kernels.triton import norm as fast_norm
from mcore_rl.kernels.triton import softmax as fast_softmax
from mcore_rl.kernels.triton import swiglu as fast_swiglu
from mcore_rl.kernels.triton.adapted_linear import AdaptedLinear
from mcore_rl.kernels.triton.convolution import ConvSilu
from mcore_rl.kernels.triton.decay import DecayAndBeta
from mcore_rl.kernels.triton.fp8_experts import Adapter, Blocks, multiply
from mcore_rl.kernels.triton.gate import SigmoidGate
from mcore_rl.kernels.triton.gated_norm import GatedNorm
from mcore_rl.kernels.triton.latent import KeysAndValues, RotateTail
from mcore_rl.kernels.triton.norm import RmsNorm
from mcore_rl.kernels.triton.rotary import Rotate
from mcore_rl.kernels.triton.rows import copy_rows, sum_rows
from mcore_rl.kernels.triton.sampled import sampled_logprobs
from mcore_rl.kernels.triton.sparse_attention import SPAN, SparseAttention
from mcore_rl.kernels.triton.squared_relu import SquaredRelu
from mcore_rl.kernels.triton.swiglu import Swiglu

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")


def random(*shape):
    return torch.randn(shape, device=DEVICE)


def sliced(tokens, heads, size):
    """As the model has them: a part of a wider projection."""
    return random(tokens, 2 * heads * size + 3)[:, 3 : 3 + heads * size].unflatten(1, (heads, size))


def assert_same(fast, reference, *inputs):
    results, direction = [], None
    for function in (fast, reference):
        leaves = [tensor.detach().requires_grad_() for tensor in inputs]
        output = function(*leaves)
        direction = torch.randn_like(output) if direction is None else direction
        results.append([output, *torch.autograd.grad(output, leaves, direction)])
    for ours, theirs in zip(*results, strict=True):
        assert (ours - theirs).abs().max() <= 2e-5 * theirs.abs().max()


@pytest.mark.parametrize("unit_length", [False, True])
@pytest.mark.parametrize(("heads", "size", "width", "last"), [(2, 128, 4, 58), (3, 24, 3, 12), (4, 16, 4, 9)])
def test_convolution(unit_length, heads, size, width, last):
    """The last program gets one token, three, or a whole run."""
    segments = Segments((1, 3, 65, 2, last), DEVICE)
    assert_same(
        lambda x, weight: ConvSilu.apply(x, weight, segments.offsets, convolution.L2_EPS if unit_length else None),
        lambda x, weight: convolution.reference(x, weight, segments, unit_length),
        sliced(71 + last, heads, size),
        random(heads * size, width),
    )


def test_convolution_in_runs_as_long_as_a_full_packs(monkeypatch):
    """Runs of 125 tokens, which no unrolling divides, and a segment that begins just before the second."""
    for name in ("FORWARD", "BACKWARD"):
        monkeypatch.setattr(fast_convolution, name, (2, *getattr(fast_convolution, name)[1:]))
    segments = Segments((123, 126), DEVICE)
    assert_same(
        lambda x, weight: ConvSilu.apply(x, weight, segments.offsets, convolution.L2_EPS),
        lambda x, weight: convolution.reference(x, weight, segments, True),
        sliced(249, 2, 128),
        random(256, 4),
    )


def test_convolution_with_a_bias_or_without_silu():
    segments, inputs = Segments((1, 3, 35, 2), DEVICE), (sliced(41, 2, 16), random(40, 1, 3), random(40))
    assert_same(
        lambda x, weight, bias: ConvSilu.apply(x, weight, segments.offsets, None, 8, bias),
        lambda x, weight, bias: convolution.conv_silu(x, weight, segments, False, 8, bias),
        *inputs,
    )
    assert_same(
        lambda x, weight: ConvSilu.apply(x, weight, segments.offsets, None, 8, None, False),
        lambda x, weight: convolution.convolve(x, weight, segments, 8),
        *inputs[:2],
    )


@pytest.mark.parametrize("parents", [(), (-1, -1, 0, 1)])
@pytest.mark.parametrize(("heads", "groups"), [(4, 2), (18, 1)])
def test_state_space(parents, heads, groups, monkeypatch):
    """The decay is slow enough for a state to outlast a chunk. 18 heads take two programs."""
    segments = Segments((140, 1, 64, 3), DEVICE, parents=parents)

    def run(tuned, *inputs):
        monkeypatch.setattr(state_space, "tuned", lambda _: tuned)
        return state_space.state_space(*inputs, segments)

    gates = random(208, heads).abs(), -0.05 * random(heads).abs(), random(heads)
    inputs = random(208, groups, 12), random(208, groups, 12), random(208, heads, 20), *gates
    assert_same(partial(run, True), partial(run, False), *inputs)


def test_gated_norm():
    assert_same(
        lambda x, weight: GatedNorm.apply(*sections(x, [(3, 24)] * 2), weight, 1e-3),
        lambda x, weight: norm.gated_norm(*x.unflatten(1, (2, 3, 24)).unbind(1), weight, 1e-3),
        random(7, 144),
        random(72),
    )


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("heads", "pairs"), [(1, 16), (19, 6)])
def test_latent_attentions_queries_and_keys(interleaved, heads, pairs):
    angles = random(5, pairs)
    tables = angles.cos(), angles.sin(), interleaved
    assert_same(
        lambda x: 2 * RotateTail.apply(2 * x, *tables),  # the products give it tensors of its own to overwrite
        lambda x: 4 * latent.rotate_tail(x, *tables),
        random(5, heads, 32),
    )
    assert_same(
        lambda *inputs: torch.cat(KeysAndValues.apply(*inputs, 24), -1),
        lambda *inputs: torch.cat(latent.keys_and_values(*inputs, 24), -1),
        random(5, heads, 44),
        random(5, 1, 2 * pairs),
    )


def test_the_sum_and_the_copies_of_a_tokens_rows():
    x, rows = random(15, 1100), torch.randperm(15, device=DEVICE).view(5, 3)
    torch.testing.assert_close(sum_rows(x, rows), x[rows].sum(1))
    assert torch.equal(copy_rows(x[:5], rows)[rows], x[:5, None].expand(-1, 3, -1))


def test_squared_relu():
    assert_same(lambda x: SquaredRelu.apply(x, None), squared_relu.squared_relu, random(5, 1, 2500))
    assert_same(SquaredRelu.apply, squared_relu.squared_relu, random(7, 100), random(7))


@pytest.mark.parametrize("zero_centred", [False, True])
def test_norm(zero_centred, monkeypatch):
    for name in ("PLAIN", "GATED"):
        monkeypatch.setattr(fast_norm, name, (3, *getattr(fast_norm, name)[1:]))
    assert_same(
        lambda x, weight: RmsNorm.apply(x, weight, None, 1e-3, zero_centred),
        lambda x, weight: norm.reference(x, weight, 1e-3, zero_centred),
        random(19, 1, 1000),
        random(1000),
    )
    assert_same(
        lambda x, weight, gate: RmsNorm.apply(x, weight, gate, 1e-3, zero_centred),
        lambda x, weight, gate: norm.reference(x, weight, 1e-3, zero_centred, gate),
        random(37, 3, 96),
        random(96),
        sliced(37, 3, 96),
    )


def test_kernels_write_into_the_gradient_of_a_split_projection():
    segments, shapes = Segments((3, 70), DEVICE), [(2, 16), (3,), (2, 16)]

    def fast(x, filters, weight):
        first, middle, gate = sections(x, shapes)
        mixed = ConvSilu.apply(first, filters, segments.offsets, None) * middle.sum() + first
        return RmsNorm.apply(mixed, weight, gate, 1e-3, False)

    def reference(x, filters, weight):
        first, gate = x[:, :32].unflatten(1, (2, 16)), x[:, 35:].unflatten(1, (2, 16))
        mixed = convolution.reference(first, filters, segments, False) * x[:, 32:35].sum() + first
        return norm.reference(mixed, weight, 1e-3, False, gate)

    assert_same(fast, reference, random(73, 67) / 9, random(32, 4), random(16))


def test_a_norm_writes_into_the_gradient_of_a_split_projection():
    assert_same(
        lambda x, weight: RmsNorm.apply(sections(x, [(5,), (3, 24)])[1], weight, None, 1e-3, True),
        lambda x, weight: norm.reference(x[:, 5:].unflatten(1, (3, 24)), weight, 1e-3, True),
        random(9, 77),
        random(24),
    )


@pytest.mark.parametrize("heads", [3, 16])
def test_decay_and_beta(heads):
    assert_same(
        lambda x, *weights: torch.stack(DecayAndBeta.apply(sections(x, [(5,), (2, heads)])[1], *weights)),
        lambda x, *weights: torch.stack(decay.reference(x[:, 5:].unflatten(1, (2, heads)), *weights)),
        3 * random(150, 5 + 2 * heads),
        random(heads),
        random(heads),
    )


def test_a_slow_decay_keeps_its_digits():
    """It compounds over a whole sample."""
    inputs = torch.linspace(-40, 100, 1400, device=DEVICE).expand(1, 2, -1).permute(2, 1, 0), random(1), random(1)
    torch.testing.assert_close(DecayAndBeta.apply(*inputs), decay.reference(*inputs), rtol=2e-5, atol=0)


def test_small_weights_add_their_gradients_to_ddps_buffer():
    segments, inputs = Segments((3, 30), DEVICE), (random(33, 2, 16), random(70, 1, 4), *random(3, 16))

    def fast(x, filters, scale, *gates):
        x = ConvSilu.apply(ConvSilu.apply(x, filters, segments.offsets, None, 3), filters, segments.offsets, None, 35)
        return sum(DecayAndBeta.apply(RmsNorm.apply(x, scale, None, 1e-3, True), *gates)).square().sum()

    def reference(x, filters, scale, *gates):
        for own in (filters[3:35, 0], filters[35:67, 0]):
            x = convolution.reference(x, own, segments, False)
        return sum(decay.reference(norm.reference(x, scale, 1e-3, True), *gates)).square().sum()

    x, *weights = (tensor.clone().requires_grad_() for tensor in inputs)
    expected = torch.autograd.grad(reference(x, *weights), weights)
    for weight, gradient in zip(weights, expected, strict=True):
        weight.main_grad = gradient.clone()
    fast(x, *weights).backward()
    for weight, gradient in zip(weights, expected, strict=True):
        assert weight.grad_added_to_main_grad and not weight.grad.any()
        assert (weight.main_grad - 2 * gradient).abs().max() <= 2e-5 * gradient.abs().max()


def test_sigmoid_gate():
    assert_same(SigmoidGate.apply, lambda x, gate: x * gate.sigmoid(), random(5, 3, 24), sliced(5, 3, 24))
    assert_same(
        lambda x: SigmoidGate.apply(*sections(x, [(3, 24)] * 2)),
        lambda x: (x[:, :72] * x[:, 72:].sigmoid()).unflatten(1, (3, 24)),
        random(5, 144),
    )


def test_swiglu():
    assert_same(lambda x: Swiglu.apply(x, None), swiglu.reference, random(5, 1, 5000))
    assert_same(Swiglu.apply, swiglu.reference, random(7, 200), random(7))


@pytest.mark.parametrize("pairs", [6, 24])
def test_rotary(pairs):
    angles = random(9, pairs)
    tables = angles.cos(), angles.sin()
    assert_same(lambda x: Rotate.apply(x, *tables), lambda x: rotary.reference(x, *tables), sliced(9, 3, 48))


def test_softmax():
    logits, targets, terms = 4 * random(4, 9001), torch.tensor([0, 9000, -3, 9001], device=DEVICE), random(4, 4)
    expected = softmax.statistics_reference(logits, targets, 0.7)
    torch.testing.assert_close(fast_softmax.statistics(logits, targets, 0.7), expected, rtol=1e-5, atol=1e-5)
    terms[0] = expected[0]
    expected = softmax.gradient_reference(logits, targets, 0.7, terms)
    torch.testing.assert_close(fast_softmax.gradient(logits, targets, 0.7, terms), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("uses_entropy", [False, True])
def test_the_fused_softmax(uses_entropy):
    """The targets are ordinary, all but certain, at the margin's edge, and beyond it."""
    hidden, rows, targets = random(5, 40), random(256, 40) / 4, torch.tensor([0, 255, 130, 7, 9], device=DEVICE)
    for token, logit in ((2, 30), (3, -85), (4, -300)):
        direction = rows[targets[token]]
        hidden[token] = logit * direction / direction.square().sum()
    z = (hidden.double() @ rows.double().T).requires_grad_()
    everything, by = z.log_softmax(1), random(2, 5) * torch.tensor([[1], [uses_entropy]], device=DEVICE)
    expected = torch.stack([everything.gather(1, targets[:, None])[:, 0], -(everything.exp() * everything).sum(1)])

    d = ((z - z.gather(1, targets[:, None])) / math.log(2) - fused_softmax.MARGIN.value).float().detach()
    values = d.exp2()
    parts = torch.stack([values, values * d]).unflatten(2, (-1, 64)).sum(3).mT.contiguous()
    terms = fused_softmax.finish(hidden, rows, 1 / math.log(2), targets, values, parts)
    torch.testing.assert_close(terms[:2].double(), expected, rtol=1e-5, atol=5e-5)
    if uses_entropy:
        grad_z = fused_softmax.with_entropy(values, targets, torch.cat([terms, by]))
    else:
        grad_z = values * (-by[0] / terms[2])[:, None]
    torch.testing.assert_close(grad_z.double(), torch.autograd.grad(expected, z, by)[0], rtol=1e-3, atol=5e-5)


def test_the_norm_of_a_sum():
    x, residual, weight = random(5, 100)[:, :70], random(5, 70), random(70)
    expected = norm.reference(x + residual, weight, 1e-6, zero_centred=True), x + residual
    torch.testing.assert_close(fast_norm.of_sum(x, residual, weight, 1e-6), expected)


rounds_to_fp8 = pytest.mark.gpu(hopper=True)  # the interpreter halves a value that rounds up to a power of two


def restored(rows, width):
    assert not rows.values.float()[:, width:].any()
    return rows.values.float()[:, :width] * rows.scales[:, None]


def assert_rounded(rows, exact):
    """To three bits of mantissa, and as finely near zero as a scale from the row's largest value allows."""
    allowed = exact.abs() / 16 + exact.abs().amax(1, keepdim=True) * 2e-5
    assert ((restored(rows, exact.shape[1]) - exact).abs() <= allowed).all()


@rounds_to_fp8
@pytest.mark.parametrize("width", [24, 1096])
def test_kernels_that_write_fp8(width):
    sizes = 1e-4 ** torch.arange(3, device=DEVICE)[:, None]
    x, weight, grad_y = (random(3, 2 * width) * sizes).requires_grad_(), random(2 * width), random(3, width)
    assert_rounded(fp8.quantise(grad_y * sizes), grad_y * sizes)
    assert_rounded(fast_norm.quantised(x, weight, 1e-6, True), norm.reference(x, weight, 1e-6, True))
    assert_rounded(fast_swiglu.quantised(x), y := swiglu.reference(x))
    assert_rounded(fast_swiglu.quantised_gradient(x, grad_y), torch.autograd.grad(y, x, grad_y)[0])


@rounds_to_fp8
def test_transposed_fp8():
    sizes = 3.0 ** (torch.arange(131, device=DEVICE)[:, None] % 3)
    x, y = ((1 + random(131, width).abs()) * sizes for width in (24, 136))
    assert_rounded(fp8.quantise_columns(y, y.max() / 448), y.T)
    first, second = fp8.balanced(*(rows := list(map(fp8.quantise, (x, y)))))
    torch.testing.assert_close(first.scales * second.scales, rows[0].scales * rows[1].scales)
    assert torch.equal(restored(fp8.transposed(first), 131)[:24], restored(first, 24).T)
    assert_rounded(fp8.transposed(second), torch.nn.functional.pad(restored(second, 136).T, (0, 0, 0, 8)))


@pytest.mark.skipif(DEVICE.type == "cuda", reason="there its products round fp32; `doctor --test` has its cases")
@pytest.mark.parametrize(("heads", "size", "block", "first"), [(6, 24, 4, 0), (2, 16, 3, 30)])
def test_sparse_attention(heads, size, block, first):
    """A budget of more than one tile, blocks that lie across a fork, and the later tokens alone, as under CP."""
    segments, index = Segments((41, 2, 9, 6), DEVICE, parents=(-1, -1, 0, 0)), random(58, 3, 8)
    sizes, places = Indexer(2, 8, 36, block), segments.seen().places
    chosen = sparse_attention.choose_blocks(index[first:, 1:], lambda at: index[at[:, 0], 0], segments, first, sizes)
    where = segments.path_starts[first:], segments.positions[first:]
    assert_same(
        lambda q, k, v: SparseAttention.apply(q, k[places], v[places], chosen, *where, block, 2 * SPAN),
        lambda q, k, v: sparse_attention.reference(q, k, v, chosen, segments, first, block),
        sliced(58 - first, heads, size),
        *random(2, 58, 2, size),
    )


@pytest.mark.parametrize(("tokens", "blocks", "size"), [(70, 131, 24), (1, 3, 8)])
def test_block_scores(tokens, blocks, size):
    """Small integers, whose products no GPU rounds."""
    query, keys = (3 * random(tokens, 4, size)).round()[:, 1:], (3 * random(blocks, size)).round()
    finished = torch.randint(blocks + 1, (tokens + 1,), device=DEVICE).int()[1:]
    expected = sparse_attention.block_scores(query, keys, finished)
    assert torch.equal(indexer.block_scores(query, keys, finished), expected)


@pytest.mark.parametrize("first", [0, 150])
def test_the_bits_are_the_blocks_that_the_reference_sees(first):
    """With all keys equal, a token's output is the mean of the values that it sees."""
    segments, index = Segments((200,), DEVICE), random(200, 3, 8)
    chosen = sparse_attention.choose_blocks(
        index[first:, 1:], lambda at: index[at[:, 0], 0], segments, first, Indexer(2, 8, 36, 3)
    )
    bits, positions = sparse_attention.as_bits(chosen, segments.positions[first:], 200, 3), segments.positions
    found = (bits[positions // 3 // 32].T >> positions // 3 % 32 & 1).bool() & (positions <= positions[first:, None])
    values = torch.eye(200, device=DEVICE)[:, None]
    expected = sparse_attention.reference(0 * values[first:], 0 * values, values, chosen, segments, first, 3)
    assert torch.equal(found, expected[:, 0] > 0)


@pytest.mark.parametrize("size", [0.1, 30])
def test_sampled_logprobs(size):
    """Top-p has emptied whole parts of the second row."""
    logits, tokens = size * random(3, 9011)[:, :9000], torch.tensor([[1], [8999], [4096]], device=DEVICE)
    logits[1, :8500] = -math.inf
    expected = logits.double().log_softmax(1).gather(1, tokens).float()
    torch.testing.assert_close(sampled_logprobs(logits, tokens.int()), expected, atol=1e-4, rtol=1e-5)


@pytest.mark.parametrize(
    ("size", "group", "second", "rank"),
    [
        *((16, 16, False, 0), (64, 128, True, 0), (0, 32, False, 0), (0, 64, True, 0)),
        *((64, 128, True, 32), (0, 32, False, 8), (16, 128, False, 16)),
    ],
)
def test_fp8_experts(size, group, second, rank):
    """Every code but NaN occurs. Expert 1 is empty, and 3 is another rank's. Size 0 has a block for each pair."""
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    chosen = torch.tensor([0, 2, 3, 4], device=DEVICE)[random(37 if size else 3, 4).topk(2).indices].flatten()
    codes = torch.randint(256, (5, 136, 256), dtype=torch.uint8, device=DEVICE)
    codes[codes % 128 == 127] = 0
    codes[:, 0] &= 0x87  # a row of subnormal numbers
    scales = (4 * random(5, 136, 256 // group)).exp()
    x = (30 * random(len(chosen) // (1 if second else 2), 256)).to(dtype)
    factors = random(len(chosen)) if second else None

    pairs, experts = None, chosen
    if size:
        parts = [part for expert in (0, 2, 3, 4) for part in (chosen == expert).nonzero()[:, 0].split(size)]
        pairs = torch.cat([F.pad(part, (0, size - len(part)), value=len(chosen)) for part in parts])
        experts = torch.stack([chosen[part[0]] for part in parts])
    used = torch.tensor([len(experts) * (size or 16)], device=DEVICE)
    experts = F.pad(experts.where(experts != 3, -1), (0, 2), value=99)  # blocks past `used` hold anything
    out = torch.full((len(chosen), 136), math.nan, dtype=dtype, device=DEVICE)
    a, b = (100 * random(5, rank, 256)).to(dtype), (100 * random(5, 136, rank)).to(dtype)
    slots = -(torch.arange(len(chosen) // 2, device=DEVICE) % 3 == 1).int()
    adapter = Adapter(a, [half.contiguous() for half in b.chunk(1 if second else 2, 1)], slots) if rank else None
    multiply(x, codes, scales, factors, Blocks(size or 16, pairs, experts, used), out, adapter)

    weights = codes.view(torch.float8_e4m3fn).double() * scales.repeat_interleave(group, 2)
    rows = x.double().repeat_interleave(len(chosen) // len(x), 0)
    adapted = weights[chosen] + (b.double() @ a.double())[chosen] * (slots == 0).repeat_interleave(2)[:, None, None]
    expected = (adapted @ rows[:, :, None])[:, :, 0] * ((chosen != 3) * (factors if second else 1))[:, None]
    norms, in_bf16 = expected.norm(dim=0), 5e-3
    if rank:  # a column of few rows may cancel, and A's product is rounded too
        norms, in_bf16 = (adapted**2 @ rows[:, :, None] ** 2).sum((0, 2)).sqrt(), 1e-2
    assert ((out - expected).norm(dim=0) / norms).max() < (1e-5 if dtype == torch.float32 else in_bf16)


@pytest.mark.parametrize(
    ("rows", "inputs", "sizes", "rank", "slots"),
    [(1, 96, [80], 8, 1), (17, 1168, [64, 32, 32, 200], 16, 3), (64, 2304, [48] * 5, 32, 8), (5, 256, [32, 32], 64, 2)],
)
def test_adapted_linear(rows, inputs, sizes, rank, slots):
    """A slot that only one row has holds NaN, which may reach no other row. The second call finds the counters used."""
    dtype = torch.bfloat16 if DEVICE.type == "cuda" else torch.float32
    a = [random(slots, rank, inputs).to(dtype) for _ in sizes]
    b = [(random(slots, size, rank) / rank**0.5).to(dtype) for size in sizes]
    layer, weight = AdaptedLinear(a, b), random(sum(sizes), inputs).to(dtype)
    for lowest in (0, -1):
        x = random(rows, inputs).to(dtype)
        chosen = torch.randint(lowest, slots - 1 if slots > 2 else slots, (rows,), dtype=torch.int32, device=DEVICE)
        if slots > 2:
            chosen[3], b[0][-1] = slots - 1, math.nan
        changes = [up.double() @ down.double() for down, up in zip(a, b, strict=True)]
        weights = weight.double() + F.pad(torch.cat(changes, 1), (0, 0, 0, 0, 0, 1))  # -1 takes the zeros
        expected = (weights[chosen.long()] @ x.double()[:, :, None])[:, :, 0]
        tolerance = (1e-5 if dtype == torch.float32 else 2e-2) * inputs**0.5 * 2
        torch.testing.assert_close(layer(x, weight, chosen).double(), expected, atol=tolerance, rtol=0, equal_nan=True)
