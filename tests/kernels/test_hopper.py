"""The products with fused steps, outputs and gradients, against torch in fp32."""

import subprocess
import sys

import pytest
import torch
import torch.nn.functional as F

from mcore_rl.kernels import norm, products, swiglu
from mcore_rl.kernels.logits import Powers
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
    from mcore_rl.kernels.hopper.mixer import Enter, Leave

    inputs = random(tokens, 1, hidden), random(hidden) / 4, random(width, hidden) / 32, random(hidden, width) / 32
    x, scale, first, last = leaves = [tensor.float().requires_grad_() for tensor in inputs]
    expected = x + F.linear(F.linear(norm.reference(x, scale, 1e-6, True), first).tanh(), last)
    direction = random(*x.shape)
    gradients = torch.autograd.grad(expected, leaves, direction.float())

    x, scale, first, last = (tensor.requires_grad_() for tensor in inputs)
    first.main_grad, last.main_grad = (gradient.clone() for gradient in gradients[2:])
    projected, residual = Enter.apply(x, scale, first, 1e-6, True)
    y = Leave.apply(projected.squeeze(1).tanh(), last, residual)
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

    ours = Powers(hidden, rows, targets, temperature)
    torch.testing.assert_close(ours.logprobs.double(), scores[0], rtol=0, atol=4e-3)
    torch.testing.assert_close(ours.entropy.double(), scores[1], rtol=0, atol=8e-3)
    grad_logits, factors = ours.gradient(by[0], by[1] if uses_entropy else None)
    assert_near(grad_logits if factors is None else grad_logits * factors, expected)

    total = torch.ones(rows.shape, device="cuda")
    ours.add_weight_gradient(hidden, expected.bfloat16(), total)
    assert_near(total - 1, expected.T @ hidden.double())


@pytest.mark.full
def test_flash_attention_4_is_imported_without_vllm():
    program = """
import sys
from mcore_rl.patches.flash_attention_4 import varlen_attention
assert varlen_attention().__name__ == "flash_attn_varlen_func"
assert "vllm.envs" not in sys.modules
import vllm
assert vllm.__version__
"""
    subprocess.run([sys.executable, "-c", program], check=True)


@hopper
@pytest.mark.parametrize(("outputs", "inputs"), [(24, 64), (2048, 2304), (1856, 200)])
def test_experts_add_their_gradients_to_ddps_buffer(outputs, inputs):
    """Some get no token, and no count is a multiple of a tile's."""
    counts = [0, 3, 0, 200, 1, 77, 0]
    x, weight, grad_y = random(281, inputs), random(7, outputs, inputs).requires_grad_(), random(281, outputs)
    weight.main_grad = torch.ones(weight.shape, device="cuda")
    products.grouped_linear(x, weight, torch.tensor(counts)).backward(grad_y)
    expected = [1 + a.double().T @ b.double() for a, b in zip(grad_y.split(counts), x.split(counts), strict=True)]
    torch.testing.assert_close(weight.main_grad.double(), torch.stack(expected), rtol=1e-4, atol=1e-3)
