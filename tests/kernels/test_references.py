"""The torch references of the stateful operations, against hand calculations and a token-by-token loop."""

import pytest
import torch
import torch.nn.functional as F

from mcore_rl.kernels import wide_attention
from mcore_rl.kernels.convolution import causal_conv
from mcore_rl.kernels.delta_rule import delta_rule
from mcore_rl.kernels.kda import kda
from mcore_rl.kernels.segments import Segments
from mcore_rl.kernels.state_space import state_space


def segments(*lengths):
    return Segments(lengths, torch.device("cpu"))


@pytest.mark.parametrize(("lengths", "expected"), [((1, 1), [1, 0]), ((2,), [1, 0.5])])
def test_the_state_lasts_as_long_as_its_sample(lengths, expected):
    ones, values = torch.ones(2, 1, 1), torch.tensor([2.0, 0.0]).view(2, 1, 1)
    output = delta_rule(ones, ones, values, torch.zeros(2, 1), torch.full((2, 1), 0.5), segments(*lengths))
    assert output.flatten().tolist() == expected


@pytest.mark.parametrize(("lengths", "carried"), [((1, 1), 0), ((2,), 1)])
def test_mambas_and_kdas_states_last_as_long_as_their_sample(lengths, carried):
    """Each halves its state at every token. KDA's second token then overwrites half of what is left."""
    ones, values, one = torch.ones(2, 1, 1), torch.tensor([2.0, 0.0]).view(2, 1, 1), torch.ones(1)
    output = state_space(ones, ones, values, ones[:, 0], (one / 2).log(), 3 * one, segments(*lengths))
    assert output.flatten().tolist() == pytest.approx([2 + 6, carried])
    output = kda(ones, ones, values, 0 * ones, ones[:, 0] / 2, 0 * one, 0 * one, segments(*lengths))
    assert output.flatten().tolist() == pytest.approx([1, carried / 4])


def token_by_token(query, key, value, log_decay, beta):
    query, key = (x.repeat_interleave(value.shape[1] // x.shape[1], dim=1) for x in (query, key))
    state, outputs = value.new_zeros(value.shape[1], key.shape[2], value.shape[2]), []
    for q, k, v, decay, strength in zip(query, key, value, log_decay.exp(), beta, strict=True):
        state = state * decay[:, None, None]
        surprise = strength[:, None] * (v - torch.einsum("hkv,hk->hv", state, k))
        state = state + k[:, :, None] * surprise[:, None]
        outputs.append(torch.einsum("hkv,hk->hv", state, q) / q.shape[-1] ** 0.5)
    return torch.stack(outputs)


@pytest.mark.parametrize("lengths", [(1, 3, 65), (64, 130, 1, 64)])
def test_a_pack_equals_each_sample_alone(lengths):
    torch.manual_seed(0)
    total = sum(lengths)
    query, key = F.normalize(torch.randn(2, total, 2, 8), dim=-1)
    inputs = [query, key, torch.randn(total, 4, 6), -0.1 * torch.rand(total, 4), torch.rand(total, 4)]
    inputs = [x.clone().requires_grad_() for x in inputs]
    packed = delta_rule(*inputs, segments(*lengths))
    alone = torch.cat([token_by_token(*sample) for sample in zip(*(x.split(lengths) for x in inputs), strict=True)])
    torch.testing.assert_close(packed, alone)
    direction = torch.randn_like(packed)
    torch.testing.assert_close(*(torch.autograd.grad(y, inputs, direction) for y in (packed, alone)), atol=1e-4, rtol=0)


def test_the_convolution_does_not_read_the_previous_sample():
    x = torch.tensor([1.0, 2, 3, 10, 20])[:, None]
    assert causal_conv(x, torch.ones(1, 4), segments(3, 2)).flatten().tolist() == [1, 3, 6, 10, 30]


def test_the_convolution_equals_torchs_on_each_sample():
    torch.manual_seed(0)
    lengths, x, weight = (1, 3, 65, 2), torch.randn(71, 5), torch.randn(5, 4)
    alone = [F.conv1d(F.pad(sample.T, (3, 0)), weight[:, None], groups=5).T for sample in x.split(lengths)]
    torch.testing.assert_close(causal_conv(x, weight, segments(*lengths)), torch.cat(alone))


@pytest.mark.parametrize("rate", [0.01, 1.0, 16.0])
def test_the_gradient_of_a_decay_rate_is_right_however_small_it_is(rate):
    """The GPU's kernels are held to this reference. At the highest rate, a state decays by about e^-20 a token."""
    torch.manual_seed(0)
    query, key = F.normalize(torch.randn(2, 300, 2, 8), dim=-1)
    inputs, direction = (
        (query, key, torch.randn(300, 2, 6), F.softplus(1 + torch.randn(300, 2) / 2)),
        torch.randn(300, 2, 6),
    )

    def gradient(run, dtype):
        (*streams, steps), rates = (
            (x.to(dtype) for x in inputs),
            torch.full((2,), rate, dtype=dtype, requires_grad=True),
        )
        output = run(*streams, -rates * steps, torch.full_like(steps, 0.5))
        return torch.autograd.grad(output, rates, direction.to(dtype))[0].double()

    ours = gradient(lambda *given: delta_rule(*given, segments(300)), torch.float32)
    torch.testing.assert_close(ours, gradient(token_by_token, torch.float64), rtol=1e-4, atol=0)


@pytest.mark.parametrize(("queries", "keys", "scale"), [(11, 11, 1.0), (6, 13, 0.3), (1, 1, 1.0)])
def test_the_backward_pass_for_wide_heads_equals_autograds(queries, keys, scale, monkeypatch):
    def attend(*inputs):
        mask = torch.ones(queries, keys).tril(keys - queries).bool()
        return F.scaled_dot_product_attention(
            *(x.transpose(1, 2) for x in inputs), mask, scale=scale, enable_gqa=True
        ).transpose(1, 2)

    monkeypatch.setattr(wide_attention, "MOST_QUERIES", 4)
    inputs = [torch.randn(2, *shape, 8, requires_grad=True) for shape in ((queries, 6), (keys, 2), (keys, 2))]
    outputs, direction = (
        (wide_attention.WideAttention.apply(attend, scale, *inputs), attend(*inputs)),
        torch.randn(2, queries, 6, 8),
    )
    torch.testing.assert_close(*(torch.autograd.grad(output, inputs, direction) for output in outputs))
