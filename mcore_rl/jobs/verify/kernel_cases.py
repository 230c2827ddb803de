"""Inputs for every GPU kernel, over the ranges that published and freshly initialised models have."""

from collections.abc import Iterator
from functools import partial
from itertools import product
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F

from mcore_rl.bridges.architecture import Indexer
from mcore_rl.jobs.verify.kernels import Case
from mcore_rl.kernels import attention, convolution, grouped_gemm, latent, norm, rotary
from mcore_rl.kernels.choice import flash_qla_applies, tuned
from mcore_rl.kernels.decay import decay_and_beta
from mcore_rl.kernels.delta_rule import delta_rule
from mcore_rl.kernels.gate import sigmoid_gate
from mcore_rl.kernels.kda import kda
from mcore_rl.kernels.logits import FusedSoftmax, Logits
from mcore_rl.kernels.segments import Segments
from mcore_rl.kernels.sparse_attention import choose_blocks, sparse_attention
from mcore_rl.kernels.squared_relu import squared_relu
from mcore_rl.kernels.state_space import state_space
from mcore_rl.kernels.swiglu import swiglu
from mcore_rl.model.scores import ChunkScorer, HeadTask, ScoreGradients

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
TOKENS = 2047
PACK = Segments((1, 3, 63, 64, 65, 1500, 351), DEVICE)
FOREST = Segments((1200, 1, 65, 3, 64, 2, 712), DEVICE, parents=(-1, -1, 0, 0, 1, 3, 5))
RATES = (0.01, 0.135, 1.0, 4.0, 16.0)
"""transformers draws exp(A_log) from this range. Each has a case, or the slow heads would hide the fast."""
SIZES = {"small activations": 1e-3, "ordinary activations": 1.0, "large activations": 30.0}
EXPERTS = {"empty experts": [1, 2, 4, 5, 6], "every token to the same experts": [0, 3, 7]}
"""Those of eight among which a token chooses three."""
EPS = 1e-6
VANISHING = {"A_log": 0.25, "dt_bias": 0.25}
"""Where a state decays by e^-16 a token or more, these gradients all but vanish, and fla's rounding shows in them."""
FP8 = 0.15
"""The tolerance for a few GEMMs in FP8, each of which is off by about 0.04."""


def random(*shape: int, size: float = 1.0) -> torch.Tensor:
    return (size * torch.randn(shape, device=DEVICE)).bfloat16()


def residual(*shape: int, size: float) -> torch.Tensor:
    """Trained models have a few tokens with one channel thousands of times the rest. Padding is all zeros."""
    x = random(*shape, size=size)
    x[::97, ..., 5] *= 3000
    x[1] = 0
    return x


def delta_rule_cases() -> Iterator[Case]:
    def mix(segments: Segments, q: Any, k: Any, v: Any, alpha: Any, beta: Any, *weights: Any) -> torch.Tensor:
        return delta_rule(q, k, v, *decay_and_beta(torch.stack([beta, alpha], 1), *weights), segments)

    def inputs(rate: float, common: float = 0.0, gates: float = 0.5) -> dict[str, torch.Tensor]:
        """Keys share a `common` part, as a trained model's do."""
        q, k = (F.normalize(random(TOKENS, 16, 128) + random(16, 128, size=common), dim=-1) for _ in range(2))
        rest = {"v": random(TOKENS, 16, 128), "alpha": random(TOKENS, 16, size=gates)}
        weights = {"A_log": _log(rate, 16), "dt_bias": torch.ones(16, device=DEVICE).bfloat16()}
        return {"q": q, "k": k} | rest | {"beta": random(TOKENS, 16, size=2 * gates)} | weights

    def with_fla() -> dict[str, float]:
        return {} if flash_qla_applies(128, 128) else VANISHING

    decays = "A_log", "dt_bias"
    case = partial(Case, "delta rule", weights=decays, atomic=decays, passes=100)
    forgetful = partial(case, looser=with_fla)
    for rate in RATES[:-1]:
        yield case(f"decay rate {rate:g}", partial(mix, PACK), partial(inputs, rate))
    yield forgetful(f"decay rate {RATES[-1]:g}", partial(mix, PACK), partial(inputs, RATES[-1]))
    yield case("keys that are alike", partial(mix, PACK), partial(inputs, 0.135, common=1.0))
    yield forgetful("saturated gates", partial(mix, PACK), partial(inputs, 1.0, gates=8.0))
    for rate, make in ((RATES[0], case), (RATES[-1], forgetful)):
        yield make(f"shared prefixes, decay rate {rate:g}", partial(mix, FOREST), partial(inputs, rate))


def kda_cases() -> Iterator[Case]:
    def inputs(rate: float, step: float) -> dict[str, torch.Tensor]:
        q, k = (F.normalize(random(TOKENS, 32, 128), dim=-1) for _ in range(2))
        gates = {"gate": random(TOKENS, 32, 128), "beta": random(TOKENS, 32).float().sigmoid()}
        weights = {"A_log": _log(rate, 32), "dt_bias": torch.full((32 * 128,), step, device=DEVICE).expm1().log()}
        return {"q": q, "k": k, "v": random(TOKENS, 32, 128)} | gates | weights

    for rate, step in [*product((1.0, 16.0), (0.001, 0.1)), (16.0, 1.0)]:
        condition = f"decay rate {rate:g}, time step {step:g}"
        looser = (VANISHING if rate * step > 10 else {}).copy
        yield Case("KDA", condition, partial(kda, segments=PACK), partial(inputs, rate, step), looser=looser)


def mamba_cases() -> Iterator[Case]:
    def mix(c: Any, b: Any, x: Any, steps: Any, log_rate: Any, skip: Any) -> torch.Tensor:
        return state_space(c, b, x, steps, -log_rate.exp(), skip, PACK)

    def inputs(rate: float, step: float) -> dict[str, torch.Tensor]:
        streams = {"C": random(TOKENS, 8, 128), "B": random(TOKENS, 8, 128), "x": random(TOKENS, 64, 64)}
        steps = step * random(TOKENS, 64).float().exp()
        return streams | {"dt": steps, "A_log": _log(rate, 64), "D": random(64).float()}

    for rate, step in [*product((1.0, 128.0), (0.001, 0.1)), (16.0, 1.0)]:  # a head's rate begins at its number
        yield Case("Mamba-2", f"decay rate {rate:g}, time step {step:g}", mix, partial(inputs, rate, step))


def attention_cases() -> Iterator[Case]:
    def inputs(heads: int, shared: int, keys: int, values: int, logits: float) -> dict[str, torch.Tensor]:
        q, k = (random(TOKENS, count, keys, size=logits**0.5) for count in (heads, shared))
        return {"q": q, "k": k, "v": random(TOKENS, shared, values)}

    # Heads of 96 take torch's kernel on Hopper too.
    shapes = (8, 2, 256, 256), (40, 8, 128, 128), (8, 8, 192, 128), (16, 8, 64, 64), (8, 2, 96, 96)
    for shape, (segments, logits) in product(shapes, [(PACK, 1.0), (PACK, 10.0), (FOREST, 1.0)]):
        condition = f"heads of {shape[2]}, {'shared prefixes' if segments.forks else f'logits of about {logits:g}'}"
        function = partial(attention.attention, segments=segments)
        yield Case("attention", condition, function, partial(inputs, *shape, logits), atomic=("q", "k", "v"))

    def with_sinks(segments: Segments, window: int, q: Any, k: Any, v: Any, sinks: Any) -> torch.Tensor:
        return attention.attention(q, k, v, segments, window=window, sinks=sinks)

    def inputs_and_sinks() -> dict[str, torch.Tensor]:
        return inputs(16, 2, 64, 64, 1.0) | {"sinks": random(16, size=3.0)}

    for (condition, segments), window in product({"packs": PACK, "shared prefixes": FOREST}.items(), (0, 128)):
        function, atomic = partial(with_sinks, segments, window), ("q", "k", "v", "sinks")
        yield Case("attention", f"sinks, window {window}, {condition}", function, inputs_and_sinks, atomic=atomic)
        function, size = partial(attention.attention, segments=segments, window=window), 256 if window else 512
        made = partial(inputs, 8, 2, size, size, 1.0)
        yield Case("attention", f"heads of {size}, window {window}, {condition}", function, made, atomic=atomic)
        for budget, first in (128, 0), (256, 0), (256, 700):  # on Hopper, only the first gathers its keys
            function = partial(_sparse, segments, budget, first)
            made, logits = partial(inputs, 24, 2, 256, 256, 10.0 if window else 1.0), 10 if window else 1
            described = f"budget {budget}, from token {first}, logits of about {logits}, {condition}"
            yield Case("sparse attention", described, function, made, atomic=atomic)


def _sparse(segments: Segments, budget: int, first: int, q: Any, k: Any, v: Any) -> torch.Tensor:
    """The indexer's inputs are the same in either dtype, so that it makes the same choice."""
    index = torch.randn(TOKENS, 5, 128, device=DEVICE, generator=torch.Generator(DEVICE).manual_seed(0)).bfloat16()
    sizes = Indexer(4, 128, budget, 4)
    chosen = choose_blocks(index[first:, 1:], lambda blocks: index[blocks[:, 0], 0], segments, first, sizes)
    return sparse_attention(q[first:], k, v, chosen.sort().values, segments, first, 4)


def layer_cases() -> Iterator[Case]:
    """The convolution, norms, gates and activations."""
    for condition, size in SIZES.items():
        yield from _layer_cases(condition, size)


def _layer_cases(condition: str, size: float) -> Iterator[Case]:
    def case(kernel: str, function: Any, streams: dict[str, Any], weight: tuple[int, ...] = ()) -> Case:
        def inputs() -> dict[str, torch.Tensor]:
            make = residual if kernel == "RMS norm" else random
            own = {name: make(TOKENS, *shape, size=size) for name, shape in streams.items()}
            return own | ({"weight": random(*weight, size=0.5)} if weight else {})

        weights = ("weight",) if weight else ()
        return Case(kernel, condition, function, inputs, weights, atomic=weights)

    def rotated(rotate: Any, x: torch.Tensor) -> torch.Tensor:
        angles = 128.0 * torch.arange(TOKENS, device=DEVICE)[:, None] * 0.6 ** torch.arange(32, device=DEVICE)
        return rotate(x.clone(), angles.cos(), angles.sin()).clone()  # it may overwrite its input and its gradient

    def gated_per_head(x: torch.Tensor, gate: torch.Tensor, weight: torch.Tensor) -> torch.Tensor:
        return norm.rms_norm(x, weight, EPS, gate=gate)

    heads = 16, 128
    for unit_length in (False, True):
        convolve = partial(convolution.conv_silu, segments=PACK, unit_length=unit_length)
        yield case("convolution", convolve, {"x": heads}, (2048, 4))
    yield case("RMS norm", partial(norm.rms_norm, eps=EPS, zero_centred=True), {"x": (1, 2560)}, (2560,))
    yield case("gated norms", gated_per_head, {"x": heads, "gate": heads}, (128,))
    yield case("gated norms", partial(norm.gated_norm, eps=EPS), {"x": (8, 512), "gate": (8, 512)}, (4096,))
    yield case("activations", sigmoid_gate, {"x": heads, "gate": heads})
    yield case("activations", swiglu, {"x": (1024,), "scale": ()})
    yield case("activations", squared_relu, {"x": (1856,), "scale": ()})
    yield case("rotary", partial(rotated, rotary.rotate), {"x": (8, 256)})
    yield case("rotary", partial(rotated, partial(latent.rotate_tail, interleaved=True)), {"x": (8, 192)})


def mlp_cases() -> Iterator[Case]:
    def block(x: Any, scale: Any, up: Any, down: Any, fp8: bool = False) -> torch.Tensor:
        if tuned(x):
            from mcore_rl.kernels.hopper.linear import Setting
            from mcore_rl.kernels.hopper.mlp import FusedMlp

            return FusedMlp.apply(x, scale, up, down, EPS, True, Setting(fp8=fp8))
        activation = squared_relu if len(up) == down.shape[1] else swiglu
        return x + F.linear(activation(F.linear(norm.rms_norm(x, scale, EPS, True), up)), down)

    def inputs(rows: int, size: float) -> dict[str, torch.Tensor]:
        weights = {"up": random(rows, 1024, size=size / 32), "down": random(1024, 3584, size=1 / 60)}
        return {"x": random(TOKENS, 1, 1024), "norm": random(1024, size=0.25)} | weights

    case = partial(Case, weights=("norm", "up", "down"), atomic=("norm",), hopper=True)
    for (activation, rows), (condition, size) in product({"SwiGLU": 7168, "ReLU": 3584}.items(), SIZES.items()):
        yield case("fused MLP", f"{activation}, {condition}", block, partial(inputs, rows, size))
    for condition, size in SIZES.items():
        yield case("FP8 MLP", condition, partial(block, fp8=True), partial(inputs, 7168, size), tolerance=FP8)


def expert_cases() -> Iterator[Case]:
    def mix(open_: list[int], fused: bool, x: Any, weights: Any, up: Any, down: Any) -> torch.Tensor:
        draws = torch.rand(TOKENS, len(open_), generator=torch.Generator().manual_seed(0))
        routes = grouped_gemm.Routes.of(torch.tensor(open_)[draws.topk(3).indices].to(DEVICE), 8)
        weights, counts = weights.flatten()[routes.order], routes.bounds.diff()
        if fused and tuned(x):
            from mcore_rl.kernels.hopper.experts import FusedExperts

            return FusedExperts.apply(x, weights, up, down, routes)
        wide = grouped_gemm.grouped_linear(grouped_gemm.Spread.apply(x, routes.tokens, routes.rows), up, counts)
        rows = grouped_gemm.grouped_linear(swiglu(wide, weights), down, counts)
        return grouped_gemm.Collect.apply(rows, routes.tokens, routes.rows)

    def inputs(size: float) -> dict[str, torch.Tensor]:
        weights = {"up": random(8, 1024, 2048, size=size / 45), "down": random(8, 2048, 512, size=1 / 23)}
        return {"x": random(TOKENS, 2048), "router": random(TOKENS, 3).float().softmax(1)} | weights

    for fused, (condition, open_), size in product((False, True), EXPERTS.items(), (1.0, 30.0)):
        kernel, function = "fused experts" if fused else "experts", partial(mix, open_, fused)
        condition = f"{condition}, activations of about {size:g}"
        yield Case(kernel, condition, function, partial(inputs, size), ("up", "down"), hopper=fused)

    def adapted(x: Any, weight: Any, a: Any, b: Any) -> torch.Tensor:
        counts = torch.tensor([0, 1, 1500, 0, 129, TOKENS - 1630])
        return grouped_gemm.adapted(lambda x: grouped_gemm.grouped_linear(x, weight, counts), x, a, b, counts, 2.0)

    def with_adapter(rank: int) -> dict[str, torch.Tensor]:
        factors = {"a": random(6, rank, 2048, size=1 / 45), "b": random(6, 1024, rank, size=0.1)}
        return {"x": random(TOKENS, 2048), "weight": random(6, 1024, 2048, size=1 / 45)} | factors

    for rank in (8, 32):
        yield Case("experts", f"adapters of rank {rank}", adapted, partial(with_adapter, rank), ("weight", "a", "b"))


class _HeadScores(torch.autograd.Function):
    """The head's kernels as a function of its input and its weight."""

    @staticmethod
    def forward(ctx: Any, form: Any, targets: Any, uses_entropy: bool, fp8: bool, hidden: Any, rows: Any) -> Any:
        ctx.logits, ctx.inputs, ctx.targets, ctx.fp8 = form(hidden, rows, targets, 1.0), (hidden, rows), targets, fp8
        return torch.stack([ctx.logits.logprobs, ctx.logits.entropy][: 1 + uses_entropy])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (hidden, rows), (by_logprob, *by_entropy) = ctx.inputs, gradients[0]
        grad_logits, factors = ctx.logits.gradient(by_logprob, by_entropy[0] if by_entropy else None)
        factors = torch.ones((), device=DEVICE) if factors is None else factors
        total = torch.zeros_like(rows, dtype=torch.float32)
        if ctx.fp8:
            from mcore_rl.kernels.hopper.fp8_head import Fp8Gradients

            Fp8Gradients(rows, {})(hidden, ctx.targets, grad_logits, factors, grad := torch.empty_like(hidden), total)
        else:
            ctx.logits.add_weight_gradient((hidden * factors).to(hidden.dtype), grad_logits, total)
            grad = grad_logits @ rows * factors
        return None, None, None, None, grad, total


class _ChosenScores(torch.autograd.Function):
    """The log-probabilities of chosen ids, and the target's within a support."""

    @staticmethod
    def forward(ctx: Any, form: Any, task: HeadTask, hidden: Any, rows: Any) -> torch.Tensor:
        one_rank = SimpleNamespace(size=lambda: 1)
        ctx.scorer = ChunkScorer(form(hidden, rows, task.targets, 1.0), task, slice(None), range(len(rows)), one_rank)
        ctx.scores, ctx.inputs = ctx.scorer.scores(), (hidden, rows)
        return torch.column_stack(ctx.scores[:3])

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (hidden, rows), (by,) = ctx.inputs, gradients
        grad_logits, _ = ctx.scorer.gradient(ctx.scores, ScoreGradients(by[:, 0], by[:, 1], by[:, 2:]))
        ctx.scorer.logits.add_weight_gradient(hidden, grad_logits, total := torch.zeros_like(rows, dtype=torch.float32))
        return None, None, grad_logits @ rows, total


def _chosen_scores(form: Any, hidden: torch.Tensor, rows: torch.Tensor) -> torch.Tensor:
    logits = hidden.float() @ rows.float().T
    support = logits.topk(12).indices
    targets, named = support[:, 3], support[:, 2:6]
    if tuned(hidden):
        return _ChosenScores.apply(form, HeadTask(targets, targets, 1.0, named, support=support), hidden, rows)
    logits = logits + (logits.bfloat16() - logits).detach() if form is Logits else logits
    within = logits.gather(1, support).log_softmax(1)
    return torch.column_stack([within[:, 3], -(within.exp() * within).sum(1), logits.log_softmax(1).gather(1, named)])


def head_cases() -> Iterator[Case]:
    def scores(form: Any, uses_entropy: bool, hidden: Any, rows: Any, fp8: bool = False) -> torch.Tensor:
        logits = hidden.float() @ rows.float().T
        targets = torch.arange(len(hidden), device=DEVICE) * 47
        targets[::2] = logits.argmax(1)[::2]
        if tuned(hidden):
            return _HeadScores.apply(form, targets, uses_entropy, fp8, hidden, rows)
        if form is Logits:  # which scores them in bf16, as transformers and the engines do
            logits = logits + (logits.bfloat16() - logits).detach()
        logprobs = logits.log_softmax(1)
        both = [logprobs.gather(1, targets[:, None])[:, 0], -(logprobs.exp() * logprobs).sum(1)]
        return torch.stack(both[: 1 + uses_entropy])

    def inputs(size: float) -> dict[str, torch.Tensor]:
        return {"hidden": random(333, 256), "weight": random(16000, 256, size=size / 16)}

    for form, uses_entropy, size in product((Logits, FusedSoftmax), (False, True), (0.1, 3.0, 20.0)):
        condition = f"logits of about {size:g}{', with entropy' if uses_entropy else ''}"
        kernel, function = "fused head" if form is FusedSoftmax else "head", partial(scores, form, uses_entropy)
        yield Case(kernel, condition, function, partial(inputs, size), hopper=form is FusedSoftmax)
    for form, size in product((Logits, FusedSoftmax), (0.1, 3.0)):
        kernel, condition = "fused head" if form is FusedSoftmax else "head", f"chosen ids, logits of about {size:g}"
        yield Case(kernel, condition, partial(_chosen_scores, form), partial(inputs, size), hopper=form is FusedSoftmax)
    for size in (0.1, 3.0, 20.0):
        function = partial(scores, FusedSoftmax, False, fp8=True)
        yield Case("FP8 head", f"logits of about {size:g}", function, partial(inputs, size), tolerance=FP8, hopper=True)


def _log(rate: float, heads: int) -> torch.Tensor:
    return torch.full((heads,), rate, device=DEVICE).log()


GROUPS = {
    "delta rule": [*delta_rule_cases()],
    "KDA": [*kda_cases()],
    "attention": [*attention_cases()],
    "layers": [
        *mamba_cases(),
        *layer_cases(),
        *mlp_cases(),
        *expert_cases(),
        *head_cases(),
    ],
}
"""Each takes about as long to compile."""
