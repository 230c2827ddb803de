"""A GRPO step beside TRL's and verl's, on one GPU: python -m benchmarks.grpo MODEL PROMPTS.jsonl --verl FOLDER

MODEL is a Qwen3.5 folder, and PROMPTS has GSM8K's `question`. All sides get the same prompts and, since random
weights never end a response, the same long-tailed lengths. The first step is left out as warm-up.
They do not fit on one card together, so they run one after another.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
from itertools import batched
from pathlib import Path
from statistics import fmean
from typing import Any

import numpy as np
import torch

from benchmarks.reward import reward
from benchmarks.turns import Turn, run_all, watching_steps
from benchmarks.workload import ACCEPTANCES, RESPONSES, fix_acceptance

N, LONGEST, GPU_MEMORY = 8, 1024, 0.1


def ours(options: argparse.Namespace, folder: Path, questions: list[str], lengths: list[int]) -> dict[str, float]:
    from mcore_rl.jobs.rl.loop import run_rl
    from mcore_rl.recipe import load_recipe
    from mcore_rl.run.folder import RunFolder
    from mcore_rl.run.steps import Hooks
    from mcore_rl.utils.logs import start_logging

    results: dict[str, float] = {}
    after_step = watching_steps(results, options.steps)
    os.environ["BENCHMARK_LENGTHS"] = json.dumps(lengths)
    (folder / "prompts.jsonl").write_text("".join(json.dumps({"prompt": text}) + "\n" for text in questions))
    settings = [f"model.path={options.model}", f"data.train={folder}/prompts.jsonl", f"output={folder}/run"]
    settings += [f"train.steps={options.steps}", f"train.batch_size={len(questions)}", "train.lr=1e-6"]
    settings += [
        f"reward.function={Path(__file__).with_name('forced_lengths.py')}:reward",
        "data.enable_thinking=false",
    ]
    recipe = load_recipe(None, [*settings, f"rollout.max_new_tokens={options.longest}", *options.overrides])
    if torch.cuda.is_available() and options.cache_gib:
        give_cache(recipe, options.cache_gib * 2**30)
    if options.drafts:
        fix_acceptance(recipe, options.drafts)
    start_logging()
    run_rl(recipe, Hooks(after_step, saves=False))
    run = RunFolder(Path(recipe.output))
    for step in range(1, options.steps + 1):
        check_lengths(run.rollouts(step), lengths, recipe.rollout.n)
    steps = run.metrics()[1:]
    names = [name for name in steps[0] if name.startswith("timing_s/") and "episode" not in name]
    names += ["rollout/logprob_diff_mean", "perf/prefix_saved", "response_length/mean"]
    names += [name for name in steps[0] if name == "rollout/draft_acceptance"]
    results |= {name: fmean(step[name] for step in steps) for name in names}
    return results | {"seconds": results.pop("timing_s/step")}


def give_cache(recipe: Any, size: int) -> None:
    from mcore_rl.bridges.formats import open_model
    from mcore_rl.inference.sglang.memory import budget
    from mcore_rl.jobs.dry_run import checked_engine

    if recipe.rollout.engine == "vllm":
        recipe.rollout.gpu_memory = GPU_MEMORY
        recipe.rollout.engine_args.setdefault("kv_cache_memory_bytes", size)
    else:
        card = torch.cuda.get_device_properties(0).total_memory
        others = budget(checked_engine(recipe, open_model(recipe.model.path)), card)
        recipe.rollout.gpu_memory = (size + others.weights + others.working) / card


def check_lengths(rollouts: Path, lengths: list[int], n: int) -> None:
    """Each group must have the lengths of some group of the workload. Partial rollouts take those out of turn."""
    found = [sum(json.loads(line)["loss_mask"]) for line in rollouts.read_bytes().splitlines()]
    if not found or not set(batched(found, n)) <= set(batched(lengths * n, n)):
        sys.exit(f"The responses in {rollouts.name} do not have the lengths that the other contenders get.")


def trl(options: argparse.Namespace, folder: Path, questions: list[str], lengths: list[int]) -> dict[str, float]:
    """With its faster choices: Liger's loss, no recomputation, no sleep, and no pass for old log-probabilities."""
    from mcore_rl.inference.vllm.environment import ENVIRONMENT

    turn = Turn()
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
        start(llm, **arguments | {"kv_cache_memory_bytes": options.cache_gib * 2**30})

    def limited(llm: Any, prompts: Any, sampling_params: Any, **arguments: Any) -> Any:
        each = [sampling_params.clone() for _ in lengths]
        for own, length in zip(each, lengths, strict=True):
            own.max_tokens, own.ignore_eos = length, True
        began, outputs = time.perf_counter(), generate(llm, prompts, each, **arguments)
        sampling.append(time.perf_counter() - began)
        return outputs

    class Clock(TrainerCallback):
        def on_train_begin(self, *_: Any, **__: Any) -> None:
            turn.wait()

        def on_step_end(self, *_: Any, **__: Any) -> None:
            ends.append(time.perf_counter())

    vllm.LLM.__init__, vllm.LLM.generate = text_only, limited
    config = GRPOConfig(
        output_dir=str(folder),
        max_steps=options.steps,
        num_generations=N,
        max_completion_length=options.longest,
        per_device_train_batch_size=options.peer_rows,
        gradient_accumulation_steps=len(lengths) // options.peer_rows,
        gradient_checkpointing=options.peer_recomputes,
        use_liger_kernel=True,
        use_vllm=True,
        vllm_mode="colocate",
        vllm_max_model_length=LONGEST * options.joined + options.longest,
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


def verl(options: argparse.Namespace, folder: Path, questions: list[str], lengths: list[int]) -> dict[str, float]:
    """Its servers listen on every interface, so it gets a network of its own."""
    job = {"model": options.model, "questions": questions, "lengths": lengths, "n": N, "steps": options.steps}
    job |= {"longest": options.longest, "cache_bytes": options.cache_gib * 2**30}
    job |= {"rows": options.peer_rows, "recomputes": options.peer_recomputes}
    (folder / "job.json").write_text(json.dumps(job))
    alone = ["unshare", "--net", *["--map-root-user"] * bool(os.geteuid())]
    # verl imports a class from TRL, if that is installed, which TRL no longer has.
    (folder / "sitecustomize.py").write_text("import sys; sys.modules['trl'] = None")
    path = os.pathsep.join([str(folder), str(options.verl.absolute()), *sys.path])
    command = [*alone, sys.executable, "-m", "benchmarks.grpo_verl", str(folder)]
    subprocess.run(command, env=os.environ | {"PYTHONPATH": path}, check=True)
    return json.loads((folder / "results.json").read_text())


CONTENDERS = {"ours": ours, "trl": trl, "verl": verl}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--only", choices=CONTENDERS)
    parser.add_argument("--verl", type=Path, help="the folder with verl and its versions of packages")
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--work", default="short", choices=RESPONSES)
    parser.add_argument("--drafts", choices=ACCEPTANCES, help="a synthetic acceptance, for ours")
    parser.add_argument("--joined", type=int, default=1, help="questions in each prompt, to make it long")
    parser.add_argument("--peer-rows", type=int, default=2 * N, help="responses in a peer's micro-batch")
    parser.add_argument("--peer-recomputes", action="store_true", help="where its activations do not fit")
    parser.add_argument("--cache-gib", type=int, default=16, help="for the KV cache and states; 0: ours chooses")
    options = parser.parse_args()
    options.batch, _, options.longest = RESPONSES[options.work]
    if options.only == "verl" and not options.verl:
        parser.error("--only verl needs --verl")
    if not options.only:
        run_all("benchmarks.grpo", [name for name in CONTENDERS if name != "verl" or options.verl], together=False)
    lines = options.prompts.read_text().split("\n")[: options.batch * options.joined]
    questions = [" ".join(json.loads(line)["question"] for line in own) for own in batched(lines, options.joined)]
    lengths = RESPONSES[options.work].lengths
    with tempfile.TemporaryDirectory() as folder:
        results = CONTENDERS[options.only](options, Path(folder), questions, lengths)
    tokens = results.get("response_length/mean", fmean(lengths)) * len(lengths)
    results["response_tokens_per_s"] = tokens / results["seconds"]
    print(options.only, json.dumps({name: round(value, 4) for name, value in results.items()}))


if __name__ == "__main__":
    main()
