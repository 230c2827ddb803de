"""Generation beside plain vLLM's, on one GPU: python -m benchmarks.generation MODEL [key=value ...]

Each contender samples 8 responses of long-tailed lengths to each prompt, with log-probabilities. `ours` is the Sampler,
under Ray. `vllm` is vLLM at its fastest: in the caller's process, with ReplaySSM and its own choice of graphs.
With `--drafts`, both draft up to three tokens, at a synthetic acceptance.
`profile` is our engine in the caller's process, and lists where the time goes.
"""

import argparse
import asyncio
import cProfile
import json
import os
import pstats
import sys
import tempfile
import time
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import torch

from benchmarks.turns import Turn, busy_share, run_all
from benchmarks.workload import ACCEPTANCES, RESPONSES, fix_acceptance
from mcore_rl.bridges.formats import open_model
from mcore_rl.inference.engine import EngineSpec, Sampling
from mcore_rl.inference.processes import OWNER
from mcore_rl.inference.sampler import Sampler
from mcore_rl.inference.vllm.arguments import engine_arguments
from mcore_rl.inference.vllm.environment import ENVIRONMENT, RENDEZVOUS
from mcore_rl.recipe import Recipe, load_recipe

N, LONGEST_PROMPT = 8, 110
type Generate = Callable[[list[list[int]], list[int]], object]


def ours(recipe: Recipe, context: int, stack: ExitStack) -> Generate:
    sampler = stack.enter_context(Sampler(recipe, context=context))

    async def generate(prompts: list[list[int]], lengths: list[int]) -> None:
        pairs = zip(prompts, lengths, strict=True)
        await asyncio.gather(*(sampler.pool.generate(0, prompt, Sampling(length)) for prompt, length in pairs))

    return lambda *requests: sampler.loop.wait(generate(*requests))


def direct(name: str, recipe: Recipe, context: int, stack: ExitStack) -> Generate:
    """Our worker class keeps vLLM's ranks off the network. It changes nothing in generation."""
    folder = stack.enter_context(tempfile.TemporaryDirectory())
    os.environ |= ENVIRONMENT | {OWNER: str(os.getpid()), RENDEZVOUS: f"{folder}/store", "GLOO_SOCKET_IFNAME": "lo"}
    os.environ |= {"NCCL_SOCKET_IFNAME": "lo", "VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    if not (on_gpu := torch.cuda.is_available()):
        from mcore_rl.patches import vllm_cpu

        vllm_cpu.apply()
    from vllm import LLM, SamplingParams

    source = open_model(recipe.model.path)
    arguments = engine_arguments(EngineSpec.of(recipe, source, context, on_gpu, False, False), source.folder)
    if name == "vllm":
        for ours_alone in ("compilation_config", "scheduler_cls", "max_num_active_seqs", "additional_config"):
            arguments.pop(ours_alone, None)
        arguments["max_num_seqs"] = recipe.rollout.max_sequences
        if drafts := arguments.get("speculative_config"):
            drafts |= {"num_speculative_tokens_per_batch_size": None, "draft_lm_head_quantization": "fp8"}
    llm = LLM(**arguments | {"load_format": "auto", "worker_cls": "mcore_rl.inference.vllm.worker.Worker"})
    options: dict[str, Any] = {"ignore_eos": True, "detokenize": False, "logprobs": 0, "flat_logprobs": True}

    def generate(prompts: list[list[int]], lengths: list[int]) -> None:
        each = [SamplingParams(max_tokens=length, **options) for length in lengths]
        llm.generate([{"prompt_token_ids": prompt} for prompt in prompts], each, use_tqdm=False)

    return generate


def profile(run: Callable[[], object]) -> None:
    with cProfile.Profile() as host:
        run()
    pstats.Stats(host).sort_stats("cumulative").print_stats(40)
    if torch.cuda.is_available():
        with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CUDA]) as trace:
            run()
        kernels: dict[str, float] = {}
        for event in trace.profiler.kineto_results.events():  # key_averages takes minutes for this many
            if event.device_type() == torch.autograd.DeviceType.CUDA:
                kernels[event.name()] = kernels.get(event.name(), 0) + event.duration_ns() / 1e9
        print(f"{sum(kernels.values()):.2f} s in kernels")
        for name in sorted(kernels, key=kernels.__getitem__, reverse=True)[:30]:
            print(f"{kernels[name]:.3f} s {name[:130]}")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--only", choices=("ours", "vllm", "profile"))
    parser.add_argument("--work", nargs="+", default=["medium"], choices=RESPONSES)
    parser.add_argument("--drafts", choices=ACCEPTANCES)
    parser.add_argument("--cache-gib", type=int, default=12, help="for the KV cache and states")
    options = parser.parse_args()
    if not options.only:
        run_all("benchmarks.generation", ("ours", "vllm"))
    groups, _, longest = map(max, zip(*(RESPONSES[name] for name in options.work), strict=True))
    settings = [f"model.path={options.model}", f"rollout.max_new_tokens={longest}", "rollout.gpu_memory=0.05"]
    settings += [f"rollout.max_sequences={groups * N}", f"rollout.draft_tokens={3 if options.drafts else 0}"]
    if torch.cuda.is_available():
        settings.append(f"rollout.engine_args.kv_cache_memory_bytes={options.cache_gib << 30}")
    recipe, turn, random = load_recipe(None, [*settings, *options.overrides]), Turn(), np.random.default_rng(0)
    if options.drafts:
        fix_acceptance(recipe, options.drafts)
    sizes, vocabulary = random.integers(40, LONGEST_PROMPT, groups), open_model(options.model).model.vocab_size
    prompts = [prompt for size in sizes for prompt in [random.integers(vocabulary, size=size).tolist()] * N]
    with ExitStack() as stack:
        started = recipe, LONGEST_PROMPT + longest, stack
        generate = ours(*started) if options.only == "ours" else direct(options.only, *started)
        generate(prompts, random.integers(2, min(48, longest), len(prompts)).tolist())
        generate(prompts[:N], [8] * N)
        turn.wait()
        for name in options.work:
            lengths = RESPONSES[name].lengths
            results, began = {"tokens": float(sum(lengths))}, time.perf_counter()
            with busy_share(results):
                generate(prompts[: len(lengths)], lengths)
                results["seconds"] = time.perf_counter() - began
            print(options.only, name, *options.overrides, json.dumps(results), flush=True)
        for count in (N, len(prompts)) if options.only == "profile" else ():
            print(f"{count} responses of {min(300, longest)} tokens")
            profile(partial(generate, prompts[:count], [min(300, longest)] * count))
    if options.only != "ours":  # on a GPU, an engine in this process can keep it from ending
        sys.stdout.flush()
        os._exit(0)


if __name__ == "__main__":
    main()
