"""The products with fused steps, outputs and gradients, against torch in fp32."""

import pytest
import torch
import torch.nn.functional as F

from mcore_rl.kernels import grouped_gemm, norm, swiglu
from mcore_rl.kernels.logits import FusedSoftmax
from tests.kernels.test_gpu import random

hopper = pytest.mark.gpu(hopper=True)


def assert_near(tuned, reference):
    assert (tuned - reference).abs().max() < 0.02 * reference.abs().max()


@hopper
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(1, 256, 512), (333, 64, 72), (1001, 1024, 3584), (301, 2048, 6144)]
)
@pytest.mark.parametrize("gated", [True, False])
def test_the_mlp_block(tokens, hidden, width, gated):
    from mcore_rl.kernels.hopper.mlp import FusedMlp

    rows, activation = (2 * width, swiglu.reference) if gated else (width, lambda x: x.relu().square())
    inputs = random(tokens, 1, hidden), random(hidden) / 4, random(rows, hidden) / 8, random(hidden, width) / 32
    x, scale, up, down = leaves = [tensor.float().requires_grad_() for tensor in inputs]
    expected = x + F.linear(activation(F.linear(norm.reference(x, scale, 1e-6, True), up)), down)
    direction = random(*x.shape)
    gradients = torch.autograd.grad(expected, leaves, direction.float())

    x, scale, up, down = (tensor.requires_grad_() for tensor in inputs)
    up.main_grad, down.main_grad = (gradient.clone() for gradient in gradients[2:])
    y = FusedMlp.apply(x, scale, up, down, 1e-6, True)
    y.backward(direction)
    ours = y, x.grad, scale.grad, up.main_grad / 2, down.main_grad / 2
    for pair in zip(ours, (expected, *gradients), strict=True):
        assert_near(*pair)


@hopper
def test_the_mlp_block_with_more_values_than_an_int32_counts():
    from mcore_rl.kernels.hopper.mlp import FusedMlp

    def last_rows(x):
        y = FusedMlp.apply(x.requires_grad_(), scale, up, down, 1e-6, True)
        return torch.cat([y[-64:], torch.autograd.grad(y, x, y)[0][-64:]])

    long, scale, up, down = random(180_000, 1, 64), random(64) / 4, random(12288, 64) / 8, random(64, 6144) / 32
    up.main_grad, down.main_grad = up.float(), down.float()
    assert_near(last_rows(long[-64:].clone()), last_rows(long))


@hopper
@pytest.mark.parametrize(
    ("tokens", "hidden", "width"), [(1, 256, 512), (333, 64, 72), (1001, 1024, 2056), (301, 2048, 5120)]
)
def test_the_projections_around_a_mixer(tokens, hidden, width):
    from mcore_rl.kernels.hopper.mixer import InputProjection, OutputProjection

    inputs = random(tokens, 1, hidden), random(hidden) / 4, random(width, hidden) / 32, random(hidden, width) / 32
    x, scale, first, last = leaves = [tensor.float().requires_grad_() for tensor in inputs]
    expected = x + F.linear(F.linear(norm.reference(x, scale, 1e-6, True), first).tanh(), last)
    direction = random(*x.shape)
    gradients = torch.autograd.grad(expected, leaves, direction.float())

    x, scale, first, last = (tensor.requires_grad_() for tensor in inputs)
    first.main_grad, last.main_grad = (gradient.clone() for gradient in gradients[2:])
    projected, residual = InputProjection.apply(x, scale, first, 1e-6, True)
    y = OutputProjection.apply(projected.squeeze(1).tanh(), last, residual)
    y.backward(direction)
    ours = y, x.grad, scale.grad, first.main_grad / 2, last.main_grad / 2
    for pair in zip(ours, (expected, *gradients), strict=True):
        assert_near(*pair)


@hopper
@pytest.mark.parametrize("uses_entropy", [False, True])
@pytest.mark.parametrize(("tokens", "temperature"), [(1, 1.0), (333, 0.7), (333, 0.04)])
def test_the_powers_of_the_logits(tokens, temperature, uses_entropy):
    """At the lowest temperature, about half of the targets are too unlikely for the product's shift."""
    hidden, rows, targets = random(tokens, 256), random(1280, 256) / 12, torch.randint(1280, (tokens,), device="cuda")
    logits = (hidden.double() @ rows.double().T).requires_grad_()
    targets[1::4] = logits.argmax(1)[1::4]
    everything, by = (logits / temperature).log_softmax(1), random(2, tokens).float()
    scores = everything.gather(1, targets[:, None])[:, 0], -(everything.exp() * everything).sum(1)
    (expected,) = torch.autograd.grad(scores, logits, (by[0], by[1] * uses_entropy))

    ours = FusedSoftmax(hidden, rows, targets, temperature)
    torch.testing.assert_close(ours.logprobs.double(), scores[0], rtol=0, atol=4e-3)
    torch.testing.assert_close(ours.entropy.double(), scores[1], rtol=0, atol=8e-3)
    grad_logits, factors = ours.gradient(by[0], by[1] if uses_entropy else None)
    assert_near(grad_logits if factors is None else grad_logits * factors, expected)

    total = torch.ones(rows.shape, device="cuda")
    ours.add_weight_gradient(hidden, expected.bfloat16(), total)
    assert_near(total - 1, expected.T @ hidden.double())


@hopper
@pytest.mark.parametrize(("outputs", "inputs"), [(24, 64), (2048, 2304), (1856, 200)])
def test_experts_add_their_gradients_to_ddps_buffer(outputs, inputs):
    """Some get no token, and no count is a multiple of a tile's."""
    counts = [0, 3, 0, 200, 1, 77, 0]
    x, weight, grad_y = random(281, inputs), random(7, outputs, inputs).requires_grad_(), random(281, outputs)
    weight.main_grad = torch.ones(weight.shape, device="cuda")
    grouped_gemm.grouped_linear(x, weight, torch.tensor(counts)).backward(grad_y)
    expected = [1 + a.double().T @ b.double() for a, b in zip(grad_y.split(counts), x.split(counts), strict=True)]
    torch.testing.assert_close(weight.main_grad.double(), torch.stack(expected), rtol=1e-4, atol=1e-3)


@hopper
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(1, 256, 512), (333, 64, 72), (1001, 2304, 1024)])
def test_the_fused_experts(tokens, hidden, width):
    """The first, the last and a middle expert get no token. The reference runs every expert on every token."""
    from mcore_rl.kernels.hopper.experts import FusedExperts

    chosen = torch.tensor([1, 2, 4, 5, 6], device="cuda")[torch.rand(tokens, 5, device="cuda").topk(3).indices]
    scale, routes = hidden**-0.5, grouped_gemm.Routes.of(chosen, 8)
    inputs = random(tokens, hidden), random(tokens, 3).float(), random(8, 2 * width, hidden) * scale
    inputs += (random(8, hidden, width) * scale,)
    x, weights, up, down = leaves = [tensor.detach().float().clone().requires_grad_() for tensor in inputs]
    shares = x.new_zeros(tokens, 8).scatter(1, chosen, weights)
    expected, direction = torch.einsum("etc,te->tc", swiglu.reference(x @ up.mT) @ down.mT, shares), random(*x.shape)
    gradients = torch.autograd.grad(expected, leaves, direction.float())

    x, weights, up, down = (tensor.requires_grad_() for tensor in inputs)
    up.main_grad, down.main_grad = map(torch.zeros_like, gradients[2:])
    up.grad_added_to_main_grad = False  # as DDP begins a pass; the first micro-batch writes, and the second adds
    for _ in range(2):
        y = FusedExperts.apply(x, weights.flatten()[routes.order], up, down, routes)
        y.backward(direction, inputs=[x, weights])
    ours = y, *(total / 2 for total in (x.grad, weights.grad, up.main_grad, down.main_grad))
    for pair in zip(ours, (expected, *gradients), strict=True):
        assert_near(*pair)


@hopper
@pytest.mark.parametrize(
    ("tokens", "hidden", "width", "rank"), [(1, 256, 512, 8), (333, 64, 72, 16), (1001, 2304, 1024, 40)]
)
def test_the_adapted_experts(tokens, hidden, width, rank):
    from mcore_rl.kernels.hopper.experts import AdaptedExperts

    chosen = torch.tensor([1, 2, 4, 5, 6], device="cuda")[torch.rand(tokens, 5, device="cuda").topk(3).indices]
    routes, shares = grouped_gemm.Routes.of(chosen, 8), torch.zeros(tokens, 8, device="cuda").scatter(1, chosen, 1)
    up, down = random(8, width, hidden) * hidden**-0.5, random(8, hidden, width) * width**-0.5
    shapes = (rank, hidden), (width, rank), (rank, width), (hidden, rank)
    inputs = random(tokens, hidden), *(random(8, *shape) * shape[1] ** -0.5 for shape in shapes)
    x, a, b, c, d = leaves = [tensor.float().clone().requires_grad_() for tensor in inputs]
    rows = (x @ (up + 0.5 * b @ a).mT).tanh() @ (down + 0.5 * d @ c).mT
    expected, direction = torch.einsum("etc,te->tc", rows, shares), random(*x.shape)
    gradients = torch.autograd.grad(expected, leaves, direction.float())

    x, *factors = (tensor.requires_grad_() for tensor in inputs)
    for factor in factors:
        factor.main_grad = torch.zeros_like(factor, dtype=torch.float32)
    for _ in range(2):
        wide = AdaptedExperts.apply(x, up, *factors[:2], 0.5, routes, True)
        y = AdaptedExperts.apply(wide.tanh(), down, *factors[2:], 0.5, routes, False)
        y.backward(direction, inputs=[x])
    ours = y, x.grad / 2, *(factor.main_grad / 2 for factor in factors)
    for pair in zip(ours, (expected, *gradients), strict=True):
        assert_near(*pair)


def relative_error(tuned, reference):
    return (tuned.float() - reference).norm() / reference.norm()


def blocks(x, scale, first, last, setting, *adapters):
    """A mixer's projections around SwiGLU, and the MLP block, are the same function."""
    from mcore_rl.kernels.hopper.mixer import InputProjection, OutputProjection
    from mcore_rl.kernels.hopper.mlp import FusedMlp

    yield FusedMlp.apply(x, scale, first, last, 1e-6, True, setting, *adapters)
    projected, residual = InputProjection.apply(x, scale, first, 1e-6, True, setting, *adapters[:2])
    yield OutputProjection.apply(swiglu.swiglu(projected.squeeze(1)), last, residual, setting, *adapters[2:])


def block_reference(x, scale, first, last):
    return x + F.linear(swiglu.reference(F.linear(norm.reference(x, scale, 1e-6, True), first)), last)


@hopper
@pytest.mark.parametrize(("tokens", "hidden", "width"), [(1, 256, 512), (333, 72, 200), (4001, 1024, 3592)])
def test_the_blocks_in_fp8(tokens, hidden, width):
    """Each product is off by about 4%. The tokens' gradients span six orders of magnitude."""
    from mcore_rl.kernels.hopper.linear import Setting

    inputs = random(tokens, 1, hidden), random(hidden) / 4, random(2 * width, hidden) / 16, random(hidden, width) / 16
    direction = (random(tokens, 1, hidden) * 1e-6 ** torch.rand(tokens, 1, 1, device="cuda")).bfloat16()
    expected = block_reference(*(leaves := [tensor.float().requires_grad_() for tensor in inputs]))
    gradients = torch.autograd.grad(expected, leaves, direction.float())

    x, scale, first, last = (tensor.requires_grad_() for tensor in inputs)
    for y in blocks(x, scale, first, last, Setting(fp8=True)):
        first.main_grad, last.main_grad = (gradient.clone() for gradient in gradients[2:])
        grad_x, grad_scale = torch.autograd.grad(y, (x, scale), direction)
        ours = y, grad_x, grad_scale, first.main_grad - gradients[2], last.main_grad - gradients[3]
        assert max(map(relative_error, ours, (expected, *gradients))) < 0.1
        assert max(map(relative_error, grad_x, gradients[0])) < 0.15


@hopper
def test_the_blocks_with_adapters():
    from mcore_rl.kernels.hopper.linear import PLAIN

    x, scale, first, last = random(333, 1, 256), random(256) / 4, random(1024, 256) / 16, random(256, 512) / 16
    inputs = x, random(24, 256) / 8, random(1024, 24) / 8, random(8, 512) / 8, random(256, 8) / 8
    wide, a, b, c, d = leaves = [tensor.float().requires_grad_() for tensor in inputs]
    expected, direction = block_reference(wide, scale, first + b @ a, last + d @ c), random(*x.shape)
    gradients = torch.autograd.grad(expected, leaves, direction.float())

    x, *adapters = (tensor.requires_grad_() for tensor in inputs)
    for y in blocks(x, scale, first, last, PLAIN, *adapters):
        for pair in zip((y, *torch.autograd.grad(y, inputs, direction)), (expected, *gradients), strict=True):
            assert_near(*pair)


@hopper
def test_an_adapter_below_the_rounding_of_its_weight_counts():
    """The weight's own part of the output cancels. Merged into it, the adapter would vanish."""
    from mcore_rl.kernels.hopper.linear import PLAIN, Linear

    x, weight = random(50, 64).repeat(1, 2), torch.tensor([1.0, -1.0]).repeat_interleave(64).repeat(128, 1)
    linear = Linear(PLAIN, weight.to(x), a := random(64, 128) / 256, b := random(128, 64) / 256)
    expected = x.float() @ (b.float() @ a.float()).T
    assert_near(linear.column_forward(x), expected)
    assert_near(linear.row_forward(x, torch.zeros_like(x)), expected)


@hopper
@pytest.mark.parametrize("broken", [torch.nan, torch.inf])
def test_fp8_hides_no_overflow(broken):
    """The step is skipped only if the gradient's norm shows it."""
    from mcore_rl.kernels.hopper.linear import Project, Setting

    weight, direction = random(64, 128).requires_grad_(), random(40, 1, 64)
    weight.main_grad, direction[7, 0, 3] = torch.zeros(64, 128, device="cuda"), broken
    Project.apply(x := random(40, 1, 128).requires_grad_(), weight, Setting(fp8=True)).backward(direction)
    assert not weight.main_grad.norm().isfinite() and not x.grad[7].isfinite().any()


@hopper
@pytest.mark.parametrize(("size", "temperature"), [(1280, 0.1), (248320, 3.0), (248320, 0.3)])
def test_the_heads_gradients_in_fp8(size, temperature):
    """The rows share a large mean, which cancels only if the long tail of the softmax is kept."""
    from mcore_rl.kernels.hopper.fp8_head import Fp8Gradients

    hidden, rows = random(333, 256), (random(size, 256) + random(256)) / 12
    targets, by = torch.randint(size, (333,), device="cuda"), random(333).float()
    leaves = hidden.float().requires_grad_(), rows.float().requires_grad_()
    logprobs = -F.cross_entropy(F.linear(*leaves) / temperature, targets, reduction="none")
    ours = torch.empty_like(hidden), torch.zeros(rows.shape, device="cuda")
    Fp8Gradients(rows, {})(hidden, targets, *FusedSoftmax(hidden, rows, targets, temperature).gradient(by, None), *ours)
    assert max(map(relative_error, ours, torch.autograd.grad(logprobs, leaves, by))) < 0.07


@hopper
def test_the_head_in_fp8_with_more_bytes_than_an_int32_counts():
    from mcore_rl.kernels.hopper.fp8_head import Fp8Gradients

    def gradients(count):
        ours = torch.empty_like(hidden[-count:]), torch.zeros(rows.shape, device="cuda")
        powers = FusedSoftmax(hidden[-count:], rows, targets[-count:], 1.0)
        Fp8Gradients(rows, {})(hidden[-count:], targets[-count:], *powers.gradient(by[-count:], None), *ours)
        return powers.logprobs[-128:], ours[0][-128:], ours[1]

    hidden, rows, targets = random(6144, 256), random(248320, 256) / 12, torch.randint(248320, (6144,), device="cuda")
    by = F.pad(random(128).float(), (6144 - 128, 0))
    assert max(map(relative_error, gradients(6144), gradients(128))) < 0.01
