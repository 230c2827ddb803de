# GRPO on GSM8K for Qwen3.5-35B-A3B, on two nodes of eight 80 GB GPUs.
model: {path: Qwen/Qwen3.5-35B-A3B}
data: {train: data/gsm8k/train.jsonl, val: data/gsm8k/test.jsonl, max_length: 1024, enable_thinking: false}
parallel: {pp: 2, ep: 8}
train: {steps: 200, batch_size: 128, lr: 1.0e-6, tokens_per_microbatch: 8192, recompute: full, save_every: 50}
rollout: {n: 8, max_new_tokens: 1024, tp: 4}
algorithm: {router_replay: true, correction: truncate}
reward: {function: gsm8k}
output: runs/grpo-moe
