"""A GRPO step beside TRL's, on one GPU: python -m benchmarks.grpo MODEL PROMPTS.jsonl [--only ours|trl]

MODEL is a Qwen3.5 folder, and PROMPTS has GSM8K's `question`. Both sides get the same prompts and, since random
weights never end a response, the same long-tailed lengths. The first step is left out as warm-up.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import batched, cycle
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

N, LONGEST, GPU_MEMORY, CACHE_BYTES = 8, 1024, 0.3, 16 * 2**30
UNCOMPILED = {"mode": 0, "cudagraph_mode": "FULL_DECODE_ONLY"}


def reward(solution_str: str) -> float:
    return sum(solution_str.encode()) % 101 / 100


def ours(options: argparse.Namespace, folder: Path, questions: list[str], lengths: list[int]) -> dict[str, float]:
    from mcore_rl.algorithms.update import PolicyUpdate
    from mcore_rl.inference.pool import Engines
    from mcore_rl.job import Job
    from mcore_rl.recipe import load_recipe
    from mcore_rl.rl import run_rl
    from mcore_rl.run.folder import RunFolder
    from mcore_rl.utils.logs import start_logging

    generate, limits = Engines.generate, cycle(lengths)

    def limited(engines: Engines, index: int, prompt: list[int], sampling: dict[str, Any], *rest: Any) -> Any:
        return generate(engines, index, prompt, sampling | {"max_tokens": next(limits), "stop_token_ids": []}, *rest)

    async def unshared_in_odd_steps(update: PolicyUpdate, groups: Any) -> dict[str, float]:
        share = False if update.job.step % 2 and update.job.step > 1 else None
        for rank in update.trainers._ranks:
            await rank.__ray_call__.remote(lambda own: setattr(own.trainer.recipe.train, "share_prefixes", share))
        return await run(update, groups)

    Engines.generate, run = limited, PolicyUpdate.run
    Job.due = Job.finish = lambda *_: False  # nothing is saved
    if options.alternate:
        PolicyUpdate.run = unshared_in_odd_steps
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in questions))
    settings = [f"model.path={options.model}", f"data.train={folder}/prompts.jsonl", f"output={folder}/run"]
    settings += [f"train.steps={options.steps}", f"train.batch_size={len(questions)}", "train.lr=1e-6"]
    settings += [f"rollout.gpu_memory={GPU_MEMORY}", f"reward.function={__file__}:reward", "data.enable_thinking=false"]
    settings += [f"rollout.engine_args.kv_cache_memory_bytes={CACHE_BYTES}"] * torch.cuda.is_available()
    settings += [f"rollout.engine_args.compilation_config={json.dumps(UNCOMPILED)}"] * options.uncompiled
    recipe = load_recipe(None, [*settings, *options.overrides])
    start_logging()
    run_rl(recipe)
    steps = RunFolder(Path(recipe.output)).metrics()[1:]
    names = [name for name in steps[0] if name.startswith("timing_s/") and "episode" not in name]
    names += ["rollout/logprob_diff_mean", "perf/prefix_saved"]
    for step in steps if options.alternate else ():
        print(json.dumps({name: round(step[name], 3) for name in names}))
    figures = {name: fmean(step[name] for step in steps) for name in names}
    return figures | {"seconds": figures.pop("timing_s/step")}


def trl(options: argparse.Namespace, folder: Path, questions: list[str], lengths: list[int]) -> dict[str, float]:
    """With its faster choices: Liger's loss, no recomputation, no sleep, and no pass for old log-probabilities."""
    from mcore_rl.inference.vllm.engine import ENVIRONMENT

    os.environ |= ENVIRONMENT | {"MASTER_ADDR": "127.0.0.1", "GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    import vllm
    from datasets import Dataset
    from transformers import AutoTokenizer, TrainerCallback
    from trl import GRPOConfig, GRPOTrainer

    from mcore_rl.distributed import world

    world.join()  # or its vLLM would open a TCP store on every interface
    start, generate, ends, sampling = vllm.LLM.__init__, vllm.LLM.generate, [], []

    def text_only(llm: Any, **arguments: Any) -> None:
        arguments |= {"language_model_only": True, "gdn_prefill_backend": "triton"}
        arguments |= {"compilation_config": UNCOMPILED} if options.uncompiled else {}
        start(llm, **arguments | {"kv_cache_memory_bytes": CACHE_BYTES})

    def limited(llm: Any, prompts: Any, sampling_params: Any, **arguments: Any) -> Any:
        each = [sampling_params.clone() for _ in lengths]
        for own, length in zip(each, lengths, strict=True):
            own.max_tokens, own.ignore_eos = length, True
        began, outputs = time.perf_counter(), generate(llm, prompts, each, **arguments)
        sampling.append(time.perf_counter() - began)
        return outputs

    class Clock(TrainerCallback):
        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    vllm.LLM.__init__, vllm.LLM.generate = text_only, limited
    config = GRPOConfig(
        output_dir=str(folder),
        max_steps=options.steps,
        num_generations=N,
        max_completion_length=LONGEST,
        per_device_train_batch_size=2 * N,
        gradient_accumulation_steps=len(questions) // 2,
        gradient_checkpointing=False,
        use_liger_kernel=True,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=2 * LONGEST,
        vllm_gpu_memory_utilization=GPU_MEMORY,
        vllm_importance_sampling_correction=False,
        model_init_kwargs={"dtype": "bfloat16"},
        chat_template_kwargs={"enable_thinking": False},
        save_strategy="no",
        report_to="none",
    )

    def rewards(completions: list[Any], **_: Any) -> list[float]:
        return [reward(messages[0]["content"]) for messages in completions]

    prompts = Dataset.from_list([{"prompt": [{"role": "user", "content": text}]} for text in questions])
    tokenizer = AutoTokenizer.from_pretrained(options.model, padding_side="left")
    GRPOTrainer(options.model, rewards, config, prompts, processing_class=tokenizer, callbacks=[Clock()]).train()
    return {"seconds": float(np.diff(ends).mean()), "timing_s/gen": fmean(sampling[1:])}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--only", choices=("ours", "trl"))
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--batch", type=int, default=64)
    parser.add_argument("--median", type=int, default=256, help="of the responses' lengths")
    parser.add_argument("--joined", type=int, default=1, help="questions in each prompt, to make it long")
    parser.add_argument("--alternate", action="store_true", help="share prefixes only in every other step")
    parser.add_argument("--longest", type=int, default=LONGEST, help="of the responses' lengths")
    parser.add_argument("--uncompiled", action="store_true", help="vLLM with CUDA graphs, but no torch.compile")
    options = parser.parse_args()
    if not options.only:
        for side in ("ours", "trl"):
            subprocess.run([sys.executable, "-m", "benchmarks.grpo", *sys.argv[1:], "--only", side], check=True)
        return
    lines = options.prompts.read_text().split("\n")[: options.batch * options.joined]
    questions = [" ".join(json.loads(line)["question"] for line in own) for own in batched(lines, options.joined)]
    drawn = np.random.default_rng(0).lognormal(np.log(options.median), 0.8, N * options.batch)
    lengths = drawn.clip(2, options.longest).astype(int)
    with tempfile.TemporaryDirectory() as folder:
        figures = (ours if options.only == "ours" else trl)(options, Path(folder), questions, lengths.tolist())
    figures["response_tokens_per_s"] = lengths.sum() / figures["seconds"]
    print(options.only, json.dumps({name: round(value, 3) for name, value in figures.items()}))


if __name__ == "__main__":
    main()
