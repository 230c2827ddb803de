"""RL through `mcore-rl serve`, with one tenant and with eight: python -m benchmarks.serve MODEL PROMPTS.jsonl

Beside them runs `mcore-rl rl` with the same adapters, and like the server without drafts. A step has the prompts and
the response lengths of `benchmarks.grpo`, which the tenants divide among them. The first step is a short warm-up.
"""

import argparse
import asyncio
import json
import os
import re
import secrets
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from itertools import batched
from pathlib import Path
from typing import Any

import numpy as np
import tinker

from benchmarks.turns import busy_share
from benchmarks.workload import RESPONSES

N, LONGEST_PROMPT = 8, 512

type Group = tuple[list[int], Sequence[int]]
"""A prompt's tokens, and the lengths of its responses."""


@contextmanager
def serving(options: argparse.Namespace, settings: list[str]) -> Iterator[tinker.ServiceClient]:
    key = f"tml-{secrets.token_hex()}"
    with tempfile.TemporaryDirectory() as folder:
        (recipe := Path(folder, "serve.yaml")).write_text("{}")
        command = [sys.executable, "-m", "mcore_rl", "serve", str(recipe), f"model.path={options.model}", *settings]
        command += [f"output={folder}/served", f"rollout.max_new_tokens={RESPONSES[options.work].longest}", "--port=0"]
        environment = os.environ | {"MCORE_RL_API_KEY": key}
        with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=environment) as server:
            try:
                assert server.stdout is not None
                if not (ready := re.search(r"TINKER_BASE_URL=(\S+)", server.stdout.readline())):
                    sys.exit("The server did not start.")
                os.environ |= {"TINKER_BASE_URL": ready[1], "TINKER_TELEMETRY": "0"}
                yield tinker.ServiceClient(base_url=ready[1], api_key=key)
            finally:
                server.terminate()


async def episode(sampler: Any, prompt: list[int], length: int, advantage: float) -> tinker.Datum:
    settings = tinker.SamplingParams(max_tokens=length, stop=[])
    (response,) = (await sampler.sample(tinker.ModelInput.from_ints(prompt), 1, settings)).sequences
    assert len(response.tokens) == length
    tokens, before = [*prompt, *response.tokens], (len(prompt) - 1, 0)
    inputs = {"logprobs": response.logprobs, "advantages": [advantage] * length}
    arrays = {name: np.pad(np.float32(values), before) for name, values in inputs.items()}
    arrays["target_tokens"] = np.array(tokens[1:])
    tensors = {name: tinker.TensorData.from_numpy(values) for name, values in arrays.items()}
    return tinker.Datum(model_input=tinker.ModelInput.from_ints(tokens[:-1]), loss_fn_inputs=tensors)


async def loop(trainer: Any, groups: Sequence[Group], steps: int) -> None:
    for _ in range(steps):
        sampler = await trainer.save_weights_and_get_sampling_client()
        wanted = [(prompt, length, (-1.0) ** at) for prompt, lengths in groups for at, length in enumerate(lengths)]
        batch = await asyncio.gather(*(episode(sampler, *one) for one in wanted))
        backward = trainer.forward_backward(batch, "importance_sampling")
        await asyncio.gather(backward, trainer.optim_step(tinker.AdamParams(learning_rate=1e-6)))


async def measure(client: Any, options: argparse.Namespace, groups: list[Group], tenants: int) -> dict[str, float]:
    """The tenants do not wait for each other between steps."""
    settings = {"base_model": options.model, "rank": options.rank, "train_unembed": False}
    trainers = [await client.create_lora_training_client(**settings) for _ in range(tenants)]

    async def run(work: list[Group], steps: int) -> None:
        await asyncio.gather(*(loop(one, work[at::tenants], steps) for at, one in enumerate(trainers)))

    await run([(prompt, [-(-length // 8) for length in lengths]) for prompt, lengths in groups], 1)
    results: dict[str, float] = {}
    with busy_share(results):
        began = time.perf_counter()
        await run(groups, options.steps - 1)
        seconds = (time.perf_counter() - began) / (options.steps - 1)
    return results | {"seconds": seconds, "response_tokens_per_s": sum(sum(own) for _, own in groups) / seconds}


def main() -> None:
    from transformers import AutoTokenizer

    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("model")
    parser.add_argument("prompts", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--only", choices=("serve", "rl"))
    parser.add_argument("--tenants", type=int, nargs="+", default=(1, 8))
    parser.add_argument("--rank", type=int, default=32)
    parser.add_argument("--steps", type=int, default=3)
    parser.add_argument("--work", default="medium", choices=RESPONSES)
    options = parser.parse_args()
    work = RESPONSES[options.work]
    if max(options.tenants) > work.prompts or options.steps < 2:
        parser.error(f"there have to be two steps, and at most {work.prompts} tenants")
    settings = [f"lora.rank={options.rank}", f"data.max_length={LONGEST_PROMPT}", f"train.batch_size={work.prompts}"]
    settings += options.overrides
    if options.only != "rl":
        tokenizer, lines = AutoTokenizer.from_pretrained(options.model), options.prompts.read_text().splitlines()
        chats = [[{"role": "user", "content": json.loads(line)["question"]}] for line in lines[: work.prompts]]
        prompts = tokenizer.apply_chat_template(chats, add_generation_prompt=True, enable_thinking=False)["input_ids"]
        groups = list(zip(prompts, batched(work.lengths, N), strict=True))
        with serving(options, settings) as client:
            for tenants in options.tenants:
                results = asyncio.run(measure(client, options, groups, tenants))
                print(f"tenants-{tenants}", json.dumps({name: round(one, 4) for name, one in results.items()}))
    if options.only != "serve":
        command = [sys.executable, "-m", "benchmarks.grpo", options.model, options.prompts, *settings]
        command += ["rollout.draft_tokens=0", "--only=ours", "--cache-gib=0", f"--work={options.work}"]
        sys.exit(subprocess.run([*command, f"--steps={options.steps}"]).returncode)


if __name__ == "__main__":
    main()
