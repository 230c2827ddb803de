"""transformers as the independent reference: plain torch, one sample at a time, and none of our weight rules."""

import math
import re
from collections.abc import Sequence
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mcore_rl.bridges.locate import read_json
from mcore_rl.data.images import open_image
from mcore_rl.data.sample import Sample
from mcore_rl.patches import transformers_kernels
from mcore_rl.toy.model import split_experts, weight_buffers
from mcore_rl.toy.shrinking import keep_layers
from mcore_rl.utils.hugging_face import config_of, model_class, quiet_transformers

CARRIED = re.compile(r"\.(visual|ple_embedding|(vision|audio)_tower|embed_(vision|audio))\.")


def load_reference(folder: Path, dtype: torch.dtype = torch.float32, layers: int | None = None) -> Any:
    """The model in a Hugging Face folder, or its first `layers`."""
    stored = read_json(folder / "config.json")
    if layers:
        keep_layers(stored.get("text_config", stored), range(layers))
    config = config_of(stored)
    transformers_kernels.apply()
    model = model_class(stored).from_pretrained(folder, config=config, dtype=dtype, experts_implementation="eager")
    for module in model.modules():
        if hasattr(module, "time_step_limit"):  # transformers clamps Nemotron's dt, and vLLM does not
            module.time_step_limit = (0.0, math.inf)
        if isinstance(module, torch.nn.Embedding):  # to us the padding token is a token like any other
            module.padding_idx = None
    return model


def round_as_fp8(model: Any, backend: str) -> None:
    """Rounds the weights, inputs and output gradients of the decoder's linear layers to E4M3, scaled by rows.

    Transformer Engine scales whole tensors, and has gradients in E5M2.
    """
    te = backend == "te"

    def rounded(x: torch.Tensor, dtype: torch.dtype = torch.float8_e4m3fn) -> torch.Tensor:
        values = x.detach().float()
        scales = values.abs().amax(() if te else -1, keepdim=True).clamp(min=1e-30) / torch.finfo(dtype).max
        return x + ((values / scales).to(dtype).float() * scales - values).to(x.dtype)

    def round_gradient(_module: Any, _inputs: Any, output: torch.Tensor) -> None:
        output.register_hook(partial(rounded, dtype=torch.float8_e5m2) if te else rounded)

    for name, module in model.named_modules():
        if isinstance(module, torch.nn.Linear) and ".layers." in name:
            module.weight.data = rounded(module.weight.data)
            module.register_forward_pre_hook(lambda _module, inputs: rounded(inputs[0]))
            module.register_forward_hook(round_gradient)


def reference_logits(model: Any, sample: Sample) -> torch.Tensor:
    """[targets, vocabulary], in fp32."""
    tokens = torch.tensor(sample.tokens, device=model.device)
    seen: dict[str, torch.Tensor] = {}
    if sample.images:
        processor = quiet_transformers().AutoImageProcessor.from_pretrained(model.name_or_path)
        images = [open_image(one.source) for one in sample.images]
        if not (is_gemma := model.config.model_type == "gemma4"):
            images = [
                own.resize((one.columns * 32, one.rows * 32)) for own, one in zip(images, sample.images, strict=True)
            ]
        seen = dict(processor(images=images, do_resize=is_gemma, return_tensors="pt").to(model.device))
        seen.pop("num_soft_tokens_per_image", None)
        seen["mm_token_type_ids"] = (tokens == model.config.image_token_id).long()[None]
    return model(tokens[None], use_cache=False, **seen).logits[0, :-1][sample.loss_mask[1:].tolist()].float()


def reference_logprobs(model: Any, sample: Sample, temperature: float = 1.0) -> torch.Tensor:
    targets = torch.tensor(sample.tokens[sample.loss_mask], device=model.device)
    return (reference_logits(model, sample) / temperature).log_softmax(-1).gather(1, targets[:, None])[:, 0]


def reference_backward(model: Any, samples: Sequence[Sample]) -> torch.Tensor:
    """Leave the gradient of the mean cross-entropy on the model, and return all targets' log-probabilities."""
    model.zero_grad()
    count, logprobs = sum(sample.num_targets for sample in samples), []
    for sample in samples:
        logprobs.append(reference_logprobs(model, sample))
        (-logprobs[-1].sum() / count).backward()
    return torch.cat(logprobs).detach()


def plain_tensors(model: Any, gradients: bool = False, vision: bool = False) -> dict[str, torch.Tensor]:
    """The text model's weights, or their gradients, under the names that `Trainer.export_weights` uses."""
    tensors: dict[str, torch.Tensor] = {}
    for name, weight in (dict(model.named_parameters()) | weight_buffers(model)).items():
        name = re.sub(r"\.(?=(vision_tower|embed_vision)\.)", ".visual.", name)
        if not CARRIED.search(name) or (vision and ".visual." in name):
            values = (
                weight.detach() if not gradients else torch.zeros_like(weight) if weight.grad is None else weight.grad
            )
            name = name.replace(".language_model.", ".").replace("model.embeddings.", "model.embed_tokens.")
            if ".self_attn.conv1d." in name:  # Kimi's three convolutions
                tensors |= {
                    name.replace("conv1d", f"{x}_conv1d"): one for x, one in zip("qkv", values.chunk(3), strict=True)
                }
            else:
                tensors.update(split_experts(name, values, model.config.model_type == "gpt_oss"))
    return tensors
