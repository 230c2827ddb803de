"""How often vLLM accepts an export's drafts: python -m benchmarks.drafting MODEL PROMPTS.jsonl

PROMPTS has GSM8K's `question`. The model's MTP head drafts one token at a time.
"""

import json
import os
import sys
from pathlib import Path

from mcore_rl.inference.vllm.environment import ENVIRONMENT

PROMPTS, NEW_TOKENS, TEMPERATURE = 128, 96, 0.7


def main(model: str, prompts: str) -> None:
    os.environ |= ENVIRONMENT | {"VLLM_ENABLE_V1_MULTIPROCESSING": "0"}
    from vllm import LLM, SamplingParams

    from mcore_rl.distributed import world

    world.join()  # or vLLM would open a TCP store on every interface
    llm = LLM(
        model,
        speculative_config={"method": "mtp", "num_speculative_tokens": 1},
        language_model_only=True,
        gdn_prefill_backend="triton",
        enforce_eager=True,
        disable_log_stats=False,
        max_model_len=1024,
        max_num_seqs=64,
        gpu_memory_utilization=0.05,
        kv_cache_memory_bytes=2**30,
    )
    rows = map(json.loads, Path(prompts).read_text().split("\n")[:PROMPTS])
    chats = [[{"role": "user", "content": row["question"]}] for row in rows]
    sampling = SamplingParams(temperature=TEMPERATURE, max_tokens=NEW_TOKENS)
    llm.chat(chats, sampling, use_tqdm=False, chat_template_kwargs={"enable_thinking": False})
    counts = {metric.name: getattr(metric, "value", 0) for metric in llm.get_metrics()}
    accepted, drafted = (counts[f"vllm:spec_decode_num_{kind}_tokens"] for kind in ("accepted", "draft"))
    print(json.dumps({"drafted": drafted, "acceptance": round(accepted / drafted, 3)}))


if __name__ == "__main__":
    main(*sys.argv[1:])
