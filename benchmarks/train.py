"""Training speed beside the peers, on one GPU: python -m benchmarks.train [CASE ...]"""

import json
import subprocess
import sys

MOE = "35B-A3B-4-layers"
CASES = {
    "2B": ["ours 2B --variations 30", "megatron 2B", "liger 2B", "bshd 2B --repeats 1"],
    "0.8B": ["ours 0.8B", "megatron 0.8B"],
    **{
        size: [
            f"{contender} {shape} {keys} {share} --no-step"
            for contender, keys in (("ours", ""), ("ours", "model.fp8=true"), ("megatron", ""), ("megatron-fp8", ""))
        ]
        for size, shape, share in (
            ("9B", "9B-8-layers", ""),
            ("27B", "27B-4-layers", ""),
            ("share", "27B-16-layers", "--share 4"),
        )
    },
    "moe": [
        f"ours {MOE} train.optimizer_on_host=true",
        f"ours {MOE} model.fp8=true --no-step",
        f"megatron {MOE} --no-step",
    ],
    **{
        family: [f"ours {shape} --no-step", f"{peer} {shape} --no-step"]
        for family, shape, peer in (
            ("nemotron", "Nemotron-3-Nano-4B --pack 8192", "transformers"),
            ("deepseek", "DeepSeek-V3-3-layers", "megatron-hybrid"),
            ("kimi", "Kimi-Linear-4-layers", "megatron-hybrid"),
            ("lfm2", "LFM2.5-350M", "transformers"),
            ("granite", "Granite-4-H-Tiny-10-layers", "transformers"),
        )
    },
    "te": ["ours 2B model.backend=te", "ours 2B model.backend=te model.fp8=true"],
    "lora": ["ours 9B lora.rank=16 train.recompute=auto --length 32768", "peft 9B --length 32768 --recomputed 24"],
    "long": [
        "ours 2B train.recompute=auto train.optimizer_on_host=true --length 131072 --repeats 1",
        "ours 2B train.recompute=auto --length 262144 --repeats 1",
        "ours 9B lora.rank=16 train.recompute=auto --length 262144 --repeats 1",
    ],
}

if __name__ == "__main__":
    if unknown := set(sys.argv[1:]) - set(CASES):
        sys.exit(f"There is no case {unknown.pop()}. The cases are {', '.join(CASES)}.")
    for arguments in (arguments for case in sys.argv[1:] or CASES for arguments in CASES[case]):
        run = subprocess.run(
            [sys.executable, "-m", "benchmarks.measure", *arguments.split()], capture_output=True, text=True
        )
        if run.returncode:
            print(f"{arguments}: failed\n{run.stderr[-1500:]}", flush=True)
        else:
            figures = json.loads(run.stdout.splitlines()[-1])
            print(f"{arguments}:", ", ".join(f"{name} {value:,}" for name, value in figures.items()), flush=True)
