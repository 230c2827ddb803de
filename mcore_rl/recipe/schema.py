"""Every recipe key, with its type, default, allowed values and meaning."""

from dataclasses import dataclass, field
from typing import Any


def key(default: Any, help: str, **limits: Any) -> Any:
    """A recipe key. `limits` may hold `choices`, `min`, `above` and `max`, which checks.py enforces."""
    metadata = {"help": help, **limits}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class ModelConfig:
    path: str = key("", "A Hugging Face folder or hub name, a Megatron checkpoint or a training checkpoint.")
    dtype: str = key("bfloat16", "The type of weights and activations.", choices=("bfloat16", "float32"))
    trust_remote_code: bool = key(False, "Let the tokenizer run code that comes with the model.")


@dataclass
class DataConfig:
    train: Any = key(None, "A file, a glob, a hub data set, or a list of these.")
    val: Any = key(None, "Held-out data, given like `train`.")
    max_length: int = key(8192, "The most tokens in a sample; in RL, in a prompt.", min=2)
    shuffle: bool = key(True, "Visit the rows in a new seeded order each epoch.")
    overlong: str = key(
        "error",
        "What to do above `max_length`. `left`, `right` and `middle` name the part that is cut.",
        choices=("error", "drop", "left", "right", "middle"),
    )
    reasoning: str = key(
        "split",
        "`split` trains each turn on the context it is served with; `template` renders the chat once.",
        choices=("split", "template"),
    )
    layout: str = key("packed", "How samples share a micro-batch.", choices=("packed", "padded"))
    on_error: str = key("error", "Stop at a row that cannot be used, or skip it.", choices=("error", "skip"))
    columns: dict[str, str] = key({}, "The file's own column for a standard name, as in `{messages: dialog}`.")
    chat_template: str | None = key(None, "A Jinja file to use, and export, in place of the model's template.")
    enable_thinking: bool | None = key(None, "Passed to the template for rows that do not set it.")
    cache_dir: str | None = key(None, "Where tokenised data is kept. Default: `mcore-rl` in the user's cache.")
    workers: int | None = key(None, "Processes that tokenise. Default: one per core.", min=1)


@dataclass
class ParallelConfig:
    tp: int = key(1, "Tensor-parallel ranks.", min=1)
    pp: int = key(1, "Pipeline stages.", min=1)
    cp: int = key(1, "Context-parallel ranks.", min=1)
    ep: int = key(1, "Expert-parallel ranks.", min=1)
    dp: int | None = key(None, "Data-parallel ranks. Default: all GPUs left over; on CPU, the fewest that fit.", min=1)
    etp: int = key(1, "Tensor-parallel ranks inside each expert.", min=1)
    vpp: int = key(1, "Chunks of layers on each stage; above 1 the pipeline is interleaved.", min=1)
    sp: bool = key(True, "Also split norms and residuals over the TP ranks (sequence parallelism).")
    layers_per_stage: list[int] | None = key(None, "Layers in each of the `pp` x `vpp` chunks. Default: even.")
    overlap: bool = key(True, "Overlap the DP gradient reduction and weight gathering with computation.")


@dataclass
class TrainConfig:
    steps: int | None = key(None, "Steps to run. Overrides `epochs`, and repeats the data as needed.", min=1)
    epochs: int = key(1, "Passes over the data.", min=1)
    batch_size: int = key(64, "Data rows a step, over all ranks.", min=1)
    tokens_per_microbatch: int = key(16384, "The token budget of a micro-batch, over its TP and CP ranks.", min=1)
    lr: float = key(1e-5, "The peak learning rate.", min=0)
    min_lr: float = key(0.0, "Where `linear` and `cosine` end.", min=0)
    schedule: str = key("constant", "The learning rate after warm-up.", choices=("constant", "linear", "cosine"))
    warmup_steps: int = key(0, "Steps of linear warm-up.", min=0)
    weight_decay: float = key(0.0, "AdamW's decay. Norms and other vectors are exempt.", min=0)
    betas: list[float] = key([0.9, 0.999], "Adam's two decay rates.")
    eps: float = key(1e-8, "Adam's epsilon.", above=0)
    clip_grad: float = key(1.0, "The largest gradient norm; 0 turns clipping off.", min=0)
    router_aux_loss: float = key(0.0, "The weight of the load-balancing loss. config.json's is not used.", min=0)
    recompute: str = key(
        "none",
        "Activations to compute again in the backward pass: the MLPs' (`selective`), or all (`full`).",
        choices=("none", "selective", "full"),
    )
    save_every: int | None = key(None, "Steps between checkpoints. One is always written at the end.", min=1)
    keep_checkpoints: int = key(2, "How many of the newest checkpoints to keep.", min=1)
    export_every: int | None = key(None, "Steps between Hugging Face exports to `exports/step-N`.", min=1)
    val_every: int | None = key(None, "Steps between validations. One always runs at the end.", min=1)
    max_skipped_steps: int = key(3, "Stop after this many non-finite gradients in a row.", min=1)
    seed: int = key(0, "Seeds the data order and the sampler.", min=0, max=2**31 - 1)


@dataclass
class RolloutConfig:
    n: int = key(8, "Responses to each prompt.", min=1)
    max_new_tokens: int = key(1024, "The most tokens in a response.", min=1)
    temperature: float = key(1.0, "Used by the sampler and the trainer alike.", min=0.01)
    max_turns: int = key(1, "Assistant turns in an episode. Only 1 is supported.", min=1, max=1)
    max_staleness: int = key(0, "Steps by which a sample may lag the trainer. Only 0 is supported.", min=0, max=0)
    tools: str | None = key(None, "Tools for the model to call. Not supported.")
    tp: int = key(1, "Tensor-parallel ranks of an engine.", min=1)
    gpu_memory: float = key(0.5, "The share of a GPU that an engine holds while awake.", above=0, max=1)
    max_sequences: int = key(256, "The most responses that an engine generates at once.", min=1)
    cuda_graphs: bool = key(True, "Decode with CUDA graphs: faster, after a slower start.")
    bucket_mib: float = key(512.0, "The size of the buffer through which weights reach the engines.", above=0)
    max_logprob_diff: float = key(0.5, "Stop when `rollout/logprob_diff_mean` passes this.", above=0)


@dataclass
class ValidationConfig:
    n: int = key(1, "Responses to each held-out prompt.", min=1)
    temperature: float | None = key(None, "0 is greedy. Default: `rollout.temperature`.", min=0)
    top_p: float = key(1.0, "Nucleus sampling, for validation only.", above=0, max=1)
    top_k: int = key(0, "Top-k sampling, for validation only; 0 is off.", min=0)


@dataclass
class RewardConfig:
    function: str = key("gsm8k", "A built-in name, or `path/to/file.py:function`.")


@dataclass
class RayConfig:
    address: str | None = key(None, "A running cluster to join. Default: start a private one on loopback.")


@dataclass
class LoraConfig:
    rank: int = key(0, "The adapters' rank. Only 0, full fine-tuning, is supported.", min=0, max=0)


@dataclass
class Recipe:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    output: str = key("", "The run folder. Running again with the same one resumes.")
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    ray: RayConfig = field(default_factory=RayConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
