"""Every recipe key, with its type, default, allowed values and meaning."""

import functools
from collections.abc import Iterator, Mapping
from dataclasses import Field, dataclass, field, fields, is_dataclass, replace
from typing import Any, Self


def key(default: Any, help: str, **limits: Any) -> Any:
    """A recipe key. `limits` may hold `choices`, `min`, `above`, `max`, and the `former` default in stored recipes."""
    metadata = {"help": help, **limits}
    if isinstance(default, list | dict):
        return field(default_factory=default.copy, metadata=metadata)
    return field(default=default, metadata=metadata)


@dataclass
class ModelConfig:
    path: str = key("", "A Hugging Face folder or hub name, a Megatron checkpoint or a training checkpoint.")
    dtype: str = key("bfloat16", "The type of weights and activations.", choices=("bfloat16", "float32"))
    backend: str = key("native", "Whose linear layers: Megatron's, or Transformer Engine's.", choices=("native", "te"))
    fp8: bool = key(False, "Multiply in FP8 in most linear layers. Needs a Hopper GPU, or `backend: te`.")
    trust_remote_code: bool = key(False, "Let the tokenizer run code that comes with the model.")


@dataclass
class DataConfig:
    train: Any = key(None, "A file, glob, folder or hub data set; a list of these; or a mapping of them to weights.")
    val: Any = key(None, "Held-out data, named like `train`. A number below 1 splits that share off `train`.")
    val_rows: int | None = key(None, "Validate on only the first so many rows.", min=1)
    max_length: int = key(8192, "The most tokens in a sample; in RL, in a prompt.", min=2)
    curriculum: Any = key(
        None, "In `rl`, `true` draws prompts by their pass rate. A number sets the least chance, by default 0.1."
    )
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
    chat_template_kwargs: dict[str, Any] = key({}, "Further variables of the template, such as `reasoning_effort`.")
    max_pixels: int = key(
        1024 * 1024, "Larger images are scaled down. A token covers 32 x 32 pixels, or 48 x 48 in Gemma.", min=4096
    )
    fetch_images: bool = key(False, "Download images that rows give as http or https URLs.")
    cache_dir: str | None = key(None, "For tokenised data; nodes share it. Default: `mcore-rl` in the user's cache.")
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
    fsdp: bool = key(False, "Also shard the matrices and their gradients over the DP and CP ranks.")


@dataclass
class TrainConfig:
    steps: int | None = key(None, "Steps to run. Overrides `epochs`, and repeats the data as needed.", min=1)
    epochs: int = key(1, "Passes over the data.", min=1)
    batch_size: int = key(64, "Data rows a step, over all ranks.", min=1)
    tokens_per_microbatch: int = key(16384, "The token budget of a micro-batch, over its TP and CP ranks.", min=1)
    lr: float = key(
        1e-5, "The peak learning rate. Unless set: 5e-7 in `dpo` and 1e-6 in `rl`; with LoRA, ten times as much.", min=0
    )
    optimizer: str = key(
        "adamw", "`muon` updates the layers' matrices, and leaves the rest to AdamW.", choices=("adamw", "muon")
    )
    min_lr: float = key(0.0, "Where `linear` and `cosine` end.", min=0)
    schedule: str = key("constant", "The learning rate after warm-up.", choices=("constant", "linear", "cosine"))
    warmup_steps: int = key(0, "Steps of linear warm-up.", min=0)
    weight_decay: float = key(0.0, "AdamW's decay. Norms and other vectors are exempt.", min=0)
    betas: list[float] = key([0.9, 0.999], "Adam's two decay rates.")
    eps: float = key(1e-8, "Adam's epsilon.", above=0)
    clip_grad: float = key(1.0, "The largest gradient norm; 0 turns clipping off.", min=0)
    router_aux_loss: float = key(0.0, "The weight of the load-balancing loss. config.json's is not used.", min=0)
    mtp_loss: float = key(
        0.0, "The weight of the MTP head's loss; 0 leaves it as it is. Unless set: 0.01 where `rl` drafts.", min=0
    )
    share_prefixes: bool | None = key(None, "Compute a common prefix once. Default: in batches where that saves 5%.")
    shortest_prefix: int = key(32, "The fewest tokens in a shared segment.", min=1)
    vision_tower: str = key("frozen", "Whether the vision tower learns.", choices=("frozen", "trained"))
    freeze_router: bool = key(False, "Leave the weights of MoE routers as they are.")
    recompute: str = key(
        "none",
        "Activations to compute again in the backward pass: the MLPs' (`selective`), or all (`full`). "
        "`offload` is `full` with the layers' inputs kept in host memory. "
        "`auto` takes the fewest layers with which each micro-batch fits.",
        choices=("none", "selective", "full", "offload", "auto"),
    )
    optimizer_on_host: bool = key(False, "Keep fp32 masters and Adam's moments in host memory: 12 bytes a weight.")
    save_every: int | None = key(None, "Steps between checkpoints. One is always written at the end.", min=1)
    save_minutes: float = key(30.0, "Minutes between checkpoints, if `save_every` is not set.", above=0)
    keep_checkpoints: int = key(2, "How many of the newest checkpoints to keep.", min=1)
    export_every: int | None = key(None, "Steps between Hugging Face exports to `exports/step-N`.", min=1)
    val_every: int | None = key(None, "Steps between validations. One always runs at the end.", min=1)
    patience: int | None = key(None, "End the run after so many validations in a row without a new best.", min=1)
    init_from: str | None = key(None, "A training checkpoint, with whose weights and optimizer state a new run begins.")
    profile_step: int | None = key(None, "Write the trainer's trace of this step to `profile/`.", min=1)
    max_minutes: float | None = key(None, "Save and exit with status 0 before so much wall time has passed.", above=0)
    hang_minutes: float = key(10.0, "End the job when ranks have waited so long for one that hangs.", above=0)
    max_skipped_steps: int = key(3, "Stop after this many non-finite gradients in a row.", min=1)
    seed: int = key(0, "Seeds the data order and the sampler.", min=0, max=2**31 - 1)


@dataclass
class RolloutConfig:
    n: int = key(8, "Responses to each prompt.", min=1)
    max_new_tokens: int = key(
        1024, "The most tokens after the prompt, tool results included. For an agent, the most sampled.", min=1
    )
    max_turn_tokens: int | None = key(None, "The most tokens that one turn samples.", min=1)
    stop: list[str] = key([], "A turn also ends with the token that completes one of these texts.")
    temperature: float = key(1.0, "Used by the sampler and the trainer alike.", min=0.01)
    top_p: float = key(1.0, "Nucleus sampling. The trainer normalises over the tokens that it kept.", above=0, max=1)
    top_k: int = key(0, "Top-k sampling, matched in the same way. With `top_p`, 0 stands for 1,024.", min=0, max=1024)
    max_turns: int | None = key(
        None, "The most assistant turns in an episode. For an agent, 1 sets no limit.", min=1, former=1
    )
    max_staleness: int = key(0, "Steps by which a sample may lag the trainer; above 0 the two run at once.", min=0)
    partial: bool = key(False, "Start more groups than a step needs, take the first to finish, and let the rest go on.")
    partial_extra: float = key(0.5, "With `partial`: the further groups, as a fraction of the batch.", above=0, max=1)
    partial_max_age: int = key(3, "With `partial`: a step waits for a group that began so many steps ago.", min=1)
    environment: str | None = key(None, "`path/to/file.py:Class`, which answers the model's turns, or `openenv:URL`.")
    tools: str | None = key(None, "`path/to/file.py:NAME`, typed functions; verl's YAML; an MCP JSON; `calculator`.")
    agent: str | None = key(None, "`path/to/file.py:function`, which runs an episode against our endpoint.")
    command: str | None = key(None, "A shell command that runs an episode against our endpoint, in a sandbox.")
    test_command: str | None = key(None, "Runs after `command`, in the same folder. Exit status 0 is a reward of 1.")
    test_timeout: float = key(600.0, "Seconds for `test_command`, after which the reward is 0.", above=0)
    sandbox_paths: list[str] = key([], "Files and folders that the sandbox can read, beside the system's programs.")
    sandbox_image: str | None = key(None, "A container image to run `command` in. Default: bubblewrap, with no image.")
    agent_history: str = key(
        "template",
        "An agent's context: what the `template` builds, as in serving, or the sampled `ids`, with all reasoning.",
        choices=("ids", "template"),
        former="ids",
    )
    max_context: int | None = key(
        None, "The most tokens of an agent's request and answer. Default: `data.max_length` + `max_new_tokens`.", min=2
    )
    endpoint_host: str = key("127.0.0.1", "The address on which each rollout worker serves agents.")
    max_request_mib: float = key(128.0, "The largest request that the endpoint takes.", above=0)
    by_source: dict[str, Any] = key({}, "For a `data_source`, its own environment, agent, tools and limits.")
    tool_timeout: float = key(30.0, "Seconds for one tool call.", above=0)
    tool_output_chars: int = key(4000, "A longer tool result is cut, with a note that says so.", min=1)
    tool_parser: str | None = key(None, "As vLLM's `--tool-call-parser`. Default: chosen from the chat template.")
    reasoning_parser: str | None = key(None, "As vLLM's `--reasoning-parser`. Default: `qwen3`.")
    episode_timeout: float | None = key(None, "Seconds for a whole episode, its wait for the engine included.", above=0)
    on_error: str = key(
        "error",
        "After an exception or `episode_timeout`: stop, `drop` the episode, or `score` it as far as it got.",
        choices=("error", "drop", "score"),
    )
    retries: int = key(0, "How often an episode begins again after a failure that is not the model's.", min=0, max=100)
    max_episodes: int | None = key(
        None, "The most episodes in flight, over all workers. Default: with agents 32 a worker, else any.", min=1
    )
    images: bool = key(False, "Serve the vision tower though no prompt has an image, for those that replies bring.")
    colocate: bool = key(True, "Engines share the trainer's GPUs. If false, they have their own.")
    workers: int | None = key(
        None, "Processes that run episodes, tools and rewards. Default: one a node; with agents, up to 8.", min=1
    )
    engine: str = key("vllm", "What samples. `sglang` needs GPUs, and its own environment.", choices=("vllm", "sglang"))
    engines: int | None = key(None, "Default: as many as the GPUs hold if colocated; otherwise, and on CPU, 1.", min=1)
    tp: int = key(1, "Tensor-parallel ranks of an engine.", min=1)
    pp: int = key(1, "Pipeline stages of an engine, each of `tp` ranks.", min=1)
    expert_parallel: bool = key(False, "Give each of a stage's `tp` ranks whole experts, not a slice of each.")
    gpu_memory: float = key(0.5, "The fraction of a GPU that an engine holds while awake.", above=0, max=1)
    sleep: bool = key(True, "A colocated engine frees its memory during updates, unless generation goes on in them.")
    offload: bool | None = key(
        None, "Keep optimizer state and an FP8 base on the host while engines are awake. Default: if needed."
    )
    max_sequences: int = key(512, "The most responses that an engine generates at once.", min=1)
    cuda_graphs: bool = key(True, "Decode with CUDA graphs: faster, after a slower start.")
    decode_steps: int = key(
        8, "The most decode steps for each turn of vLLM's scheduler. 1: its own way.", min=1, max=256
    )
    state_dtype: str = key(
        "float32", "The type of an engine's recurrent states. `float16` decodes faster.", choices=("float32", "float16")
    )
    prefix_cache: bool = key(True, "Reuse the prompt's cache within a group and between turns. Router replay does.")
    draft_tokens: int = key(
        0, "The most tokens that the MTP head drafts at a time. Unless set: 3 for Qwen3.5 on GPUs.", min=0
    )
    engine_args: dict[str, Any] = key({}, "Further arguments for vLLM's `AsyncEngineArgs`, or SGLang's `ServerArgs`.")
    transport: str = key(
        "auto",
        "How weights reach the engines. `auto`: `ipc`, or else `host`, if colocated; `broadcast` if not.",
        choices=("auto", "ipc", "host", "broadcast"),
    )
    merge_lora: bool | None = key(
        None, "If false, a sync in `rl` sends only the adapters. By default it does so for a MoE on the FP8 base."
    )
    bucket_mib: float = key(512.0, "The size of the buffer through which weights reach the engines.", above=0)
    max_logprob_diff: float = key(0.5, "Stop when `rollout/logprob_diff_mean` passes this.", above=0)
    max_restarts: int = key(3, "How often in a run a dead engine is replaced.", min=0)

    def for_source(self, data_source: str) -> "RolloutConfig":
        """A source's agent takes the place of the run's environment and tools, and the other way round."""
        if not (own := self.by_source.get(data_source)):
            return self
        runners = ["agent", "command", "test_command"]
        brings_agent, answers = own.get("agent") or own.get("command"), own.get("environment") or own.get("tools")
        displaced: dict[str, Any] = dict.fromkeys(runners if brings_agent or answers else [])
        displaced |= {"environment": None, "tools": None} if brings_agent else {}
        return replace(self, by_source={}, **displaced | own)

    @property
    def variants(self) -> list["RolloutConfig"]:
        return [self, *map(self.for_source, self.by_source)]

    @property
    def is_filtered(self) -> bool:
        """Whether training samples from a part of the vocabulary."""
        return self.top_p < 1 or self.top_k > 0

    @property
    def has_agent(self) -> bool:
        """Whether a function or a command runs the episodes."""
        return bool(self.agent or self.command)

    @property
    def serves_agents(self) -> bool:
        return any(one.has_agent for one in self.variants)

    def longest_episode(self, prompt: int, validation: "ValidationConfig | None" = None) -> int:
        """The most tokens of a sample whose prompt has so many, in training or else also in `validation`."""
        held_out = max(one.max_new_tokens or 0 for one in validation.variants) if validation else 0
        limits = (
            (one.has_agent and one.max_context) or prompt + max(one.max_new_tokens, held_out) for one in self.variants
        )
        return max(limits)

    @property
    def has_turns(self) -> bool:
        """Whether anything answers the model."""
        return any(one.has_agent or ((one.tools or one.environment) and one.max_turns != 1) for one in self.variants)

    @property
    def batches_ahead(self) -> float:
        """How many run beside those of the step in progress."""
        return self.partial_extra if self.partial else self.max_staleness

    @property
    def max_age(self) -> int:
        """The most updates between an episode's first token and its own."""
        return self.partial_max_age if self.partial else self.max_staleness

    @property
    def off_policy(self) -> bool:
        """Whether generation goes on across updates."""
        return self.batches_ahead > 0

    @property
    def sleeps(self) -> bool:
        """Whether the engines give up their memory during updates."""
        return self.colocate and self.sleep and not self.off_policy

    @property
    def engine_name(self) -> str:
        return {"vllm": "vLLM", "sglang": "SGLang"}[self.engine]

    @property
    def ranks(self) -> int:
        """The GPUs of one engine."""
        return self.tp * self.pp


@dataclass
class AlgorithmConfig:
    advantage: str = key(
        "grpo",
        "`grpo`, `dr_grpo`, `rloo`, `reinforce++`, `reinforce++_baseline`, `gae` (a critic); for `sppo`, `soft_mean` "
        "or `win_rate`; or `file.py:name`.",
    )
    loss: str = key("ppo", "`ppo`, `gspo`, `cispo`; for self-play `sppo`, `online_dpo`, `spin`; or `file.py:name`.")
    clip_low: float = key(0.2, "The ratio is clipped from 1 - this. Unless set: 3e-4 in `gspo`, 1 in `cispo`.", min=0)
    clip_high: float = key(0.2, "The ratio is clipped up to 1 + this. Unless set: 4e-4 in `gspo`, 4 in `cispo`.", min=0)
    dual_clip: float = key(3.0, "In `ppo`, the largest ratio that a negative advantage sees.", above=1)
    aggregation: str | None = key(
        None,
        "How token losses are averaged. Default: `token-mean`; for `gspo` and `sppo`, `seq-mean-token-mean`.",
        choices=("token-mean", "seq-mean-token-sum", "seq-mean-token-mean", "seq-mean-token-sum-norm"),
    )
    gamma: float = key(1.0, "The discount per token.", min=0, max=1)
    gae_lambda: float = key(1.0, "In `gae`, from the critic's next value (0) to the whole return (1).", min=0, max=1)
    resample: str = key(
        "none",
        "PF-PPO: draw the step's episodes again, with weights that depend on their scores.",
        choices=("none", "pow", "max_min", "max_random"),
    )
    resample_power: float = key(2.0, "In `pow`, the weight is the score's magnitude to this power.", min=0)
    entropy_bonus: float = key(0.0, "The weight of the entropy, which is subtracted from the loss.")
    kl_coef: float = key(0.0, "The weight of the KL to the reference. At 0 there is no reference.", min=0)
    kl_in: str = key("loss", "Where the KL term goes.", choices=("loss", "reward"))
    kl_estimator: str | None = key(None, "Default: `k3` in the loss, `k1` in the reward.", choices=("k1", "k2", "k3"))
    reference_reset_every: int | None = key(None, "Steps after which the policy becomes the reference.", min=1)
    minibatches: int = key(1, "Updates into which a step's groups are divided.", min=1)
    epochs: int = key(1, "Passes over a step's episodes.", min=1)
    filter_groups: bool = key(False, "Replace groups whose scores are all equal by further prompts.")
    max_refills: int = key(8, "The most such replacements in a step, in multiples of `train.batch_size`.", min=0)
    length_buffer: int = key(0, "The last tokens before `rollout.max_new_tokens`, which are penalised.", min=0)
    length_penalty: float = key(1.0, "The penalty for using the whole of `length_buffer`.", min=0)
    correction: str | None = key(
        None,
        "Importance weights for the mismatch with the sampler. Default: `truncate`.",
        choices=("none", "truncate", "mask"),
    )
    correction_level: str = key("token", "What gets one weight.", choices=("token", "sequence"))
    correction_max: float = key(2.0, "Larger weights are capped (`truncate`) or zeroed (`mask`).", min=1)
    correction_min: float = key(0.5, "`mask` also zeroes smaller weights.", min=0, max=1)
    router_replay: bool = key(
        False, "Train each token on the experts that the sampler chose for it. Unless set: on where the engine can."
    )
    sppo_eta: float = key(1.0, "In `sppo`, the log-ratio that an advantage of 1 asks for.", above=0)

    @property
    def pairs(self) -> bool:
        """Whether the loss is that of `preference`, on pairs."""
        return self.loss in ("online_dpo", "spin")


@dataclass
class CriticConfig:
    lr: float = key(1e-4, "The value head's learning rate. It has no schedule.", min=0)
    loss_weight: float = key(0.5, "The weight of the value loss, which also trains the shared backbone.", above=0)
    clip: float = key(0.5, "How far a value may move in a step before its loss is clipped.", above=0)
    warmup_steps: int = key(0, "First steps, in which only the value head changes.", min=0)


@dataclass
class ValidationConfig:
    n: int = key(1, "Responses to each held-out prompt.", min=1)
    temperature: float | None = key(None, "0 is greedy. Default: `rollout.temperature`.", min=0)
    top_p: float = key(1.0, "Nucleus sampling. Unless set: `rollout.top_p`.", above=0, max=1)
    top_k: int = key(0, "Top-k sampling; 0 is off. Unless set: `rollout.top_k`.", min=0)
    min_p: float = key(0.0, "Leaves out tokens below this fraction of the likeliest one's probability.", min=0, max=1)
    presence_penalty: float = key(0.0, "Taken from the logit of each token that a turn already has.", min=-2, max=2)
    max_new_tokens: int | None = key(None, "Default: `rollout.max_new_tokens`.", min=1)
    by_source: dict[str, Any] = key({}, "For a `data_source`, or a file without one, its own values of these keys.")

    def for_source(self, name: str) -> "ValidationConfig":
        return replace(self, by_source={}, **self.by_source.get(name, {}))

    @property
    def variants(self) -> list["ValidationConfig"]:
        return [self, *map(self.for_source, self.by_source)]


@dataclass
class RewardConfig:
    function: Any = key(
        None,
        "A built-in name, `path/to/file.py:function`, or a mapping of these to weights. "
        "Default: `none` beside an environment, agent or teacher, and in `sample`; otherwise it has to be named.",
        former="gsm8k",
    )
    by_source: dict[str, Any] = key({}, "For a `data_source`, what to use in place of `function`.")
    kwargs: dict[str, Any] = key({}, "Further arguments, for each function that takes them.")
    timeout: float = key(300.0, "Seconds for one call.", above=0)
    on_error: str = key(
        "error",
        "After an exception or a time-out: stop, `drop` the episode, or score it `zero`. Both are counted.",
        choices=("error", "drop", "zero"),
    )
    concurrency: int = key(32, "The most calls of one function at once, divided among the rollout workers.", min=1)
    processes: bool = key(False, "Call plain functions in processes, which a time-out ends, rather than threads.")


@dataclass
class RayConfig:
    address: str | None = key(None, "A running cluster to join. Default: start a private one on loopback.")
    timeline: bool = key(False, "Write Ray's trace of the run to `timeline.json`.")


@dataclass
class LoggingConfig:
    tensorboard: bool = key(True, "Also write the metrics to `tensorboard/`.")
    wandb_project: str | None = key(None, "Also send the metrics to this Weights & Biases project.")
    rollouts_gib: float | None = key(20.0, "Past this size `rollouts/` is thinned out. `null` keeps all.", above=0)


@dataclass
class LoraConfig:
    rank: int = key(0, "The adapters' rank. With 0, and no `path`, all weights are trained.", min=0)
    alpha: float | None = key(None, "An adapter is scaled by `alpha` / `rank`. Default: twice the rank.", above=0)
    targets: list[str] | None = key(
        None, "Projections such as `q_proj`, `experts` and `lm_head`. Default: all but the last."
    )
    path: str | None = key(None, "A PEFT adapter folder to start from. It sets the rank, `alpha` and the targets.")
    base: str = key(
        "bfloat16", "With `fp8` the frozen layers are rounded, and take half the memory.", choices=("bfloat16", "fp8")
    )


@dataclass
class PreferenceConfig:
    loss: str = key("dpo", "For `mcore-rl dpo`, and for pairs in `rl`.", choices=("dpo", "ipo", "simpo", "kto"))
    beta: float = key(0.1, "The scale of the implicit reward. Unless set: 2 in `simpo`.", above=0)
    margin: float = key(0.5, "SimPO's target margin, gamma.", min=0)
    sft_weight: float = key(0.0, "The weight of the chosen answers' mean cross-entropy, added to the loss.", min=0)
    desirable_weight: float = key(1.0, "In KTO, the weight of a good answer's loss.", min=0)
    undesirable_weight: float = key(1.0, "In KTO, the weight of a bad answer's loss.", min=0)


@dataclass
class TeacherConfig:
    path: Any = key(None, "A model to distil or, in `rl`, a mapping from `data_source` to such models.")
    coef: float = key(1.0, "The weight of the teacher's term. In `sft`, cross-entropy has the rest of 1.", above=0)
    top_k: int = key(0, "Match the teacher's so many likeliest tokens. With 0, only the sampled one.", min=0, max=1024)
    divergence: str | None = key(
        None, "The KL over `top_k`. Default: `reverse` in `rl`, `forward` in `sft`.", choices=("forward", "reverse")
    )
    context: str | None = key(
        None, "A column that only the teacher sees. Without `path`, the model is its own teacher."
    )

    @property
    def paths(self) -> list[str]:
        return (
            list(dict.fromkeys(self.path.values()))
            if isinstance(self.path, dict)
            else ([self.path] if self.path else [])
        )

    def path_for(self, data_source: str) -> str:
        return self.path[data_source] if isinstance(self.path, dict) else self.path


@dataclass
class Recipe:
    model: ModelConfig = field(default_factory=ModelConfig)
    data: DataConfig = field(default_factory=DataConfig)
    parallel: ParallelConfig = field(default_factory=ParallelConfig)
    train: TrainConfig = field(default_factory=TrainConfig)
    output: str = key("", "The run folder. Running again with the same one resumes.")
    rollout: RolloutConfig = field(default_factory=RolloutConfig)
    algorithm: AlgorithmConfig = field(default_factory=AlgorithmConfig)
    validation: ValidationConfig = field(default_factory=ValidationConfig)
    reward: RewardConfig = field(default_factory=RewardConfig)
    ray: RayConfig = field(default_factory=RayConfig)
    logging: LoggingConfig = field(default_factory=LoggingConfig)
    lora: LoraConfig = field(default_factory=LoraConfig)
    critic: CriticConfig = field(default_factory=CriticConfig)
    preference: PreferenceConfig = field(default_factory=PreferenceConfig)
    teacher: TeacherConfig = field(default_factory=TeacherConfig)
    given: frozenset[str] = field(default=frozenset(), kw_only=True, compare=False, repr=False)
    """The keys that a file or an override names, be it with their defaults."""
    written: frozenset[str] = field(default=frozenset(), kw_only=True, compare=False, repr=False)
    """The sections of those, but for a recipe that a run has dumped, which has them all."""

    def get(self, key: str) -> Any:
        return functools.reduce(getattr, key.split("."), self)

    def is_set(self, key: str) -> bool:
        """Whether the user has chosen the value, in a recipe or from Python."""
        return (key in self.given and self.get(key) is not None) or self.get(key) != _DEFAULT.get(key)

    def with_values(self, values: Mapping[str, Any]) -> Self:
        changed: dict[str, Any] = {}
        for key, value in values.items():
            name, _, own = key.partition(".")
            changed[name] = replace(changed.get(name, getattr(self, name)), **{own: value}) if own else value
        return replace(self, **changed)

    def unless_set(self, values: Mapping[str, Any]) -> Self:
        """Afterwards they count as set."""
        unset = {key: value for key, value in values.items() if not self.is_set(key)}
        return replace(self.with_values(unset), given=self.given.union(unset))

    @property
    def needs_reward_function(self) -> bool:
        """Whether nothing else can tell the model what is good."""
        return not (
            self.has_teacher
            or self.algorithm.loss == "spin"
            or self.rollout.environment
            or self.rollout.agent
            or self.rollout.test_command
        )

    @property
    def has_teacher(self) -> bool:
        return bool(self.teacher.path or self.teacher.context)

    @property
    def has_lora(self) -> bool:
        return bool(self.lora.rank or self.lora.path)

    @property
    def has_critic(self) -> bool:
        return self.algorithm.advantage == "gae"

    @property
    def has_reference(self) -> bool:
        """Whether an RL run keeps a second set of weights."""
        return bool(self.algorithm.kl_coef) or (self.algorithm.pairs and self.preference.loss != "simpo")

    @property
    def asks_for_rl(self) -> bool:
        needs_rollouts = self.teacher.context or (self.teacher.path and not self.teacher.top_k)
        sections = ("rollout", "algorithm", "critic", "reward", "validation", "ray")
        return bool(needs_rollouts) or any(map(self._asks_for, sections))

    @property
    def asks_for_dpo(self) -> bool:
        return self._asks_for("preference") and not self.asks_for_rl

    def _asks_for(self, section: str) -> bool:
        return section in self.written or any(
            value not in (default := _DEFAULT.get(key), spec.metadata.get("former", default))
            for key, spec, value in walk(getattr(self, section), f"{section}.")
        )


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """The dotted name, declaration and value of every key."""
    for spec in fields(section):
        if is_dataclass(value := getattr(section, spec.name)):
            yield from walk(value, f"{prefix}{spec.name}.")
        elif "help" in spec.metadata:
            yield prefix + spec.name, spec, value


_DEFAULT = Recipe()
KEYS = {key: spec for key, spec, _ in walk(_DEFAULT)}
SECTIONS = list(dict.fromkeys(key.partition(".")[0] for key in KEYS))
