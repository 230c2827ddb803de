# Pairs of `chosen` and `rejected`, on one node.
# mcore-rl plan examples/dpo.yaml --gpus 8
model: {path: Qwen/Qwen3.5-4B}
data: {train: data/pairs.jsonl, val: 0.02, max_length: 4096}
train: {batch_size: 128, tokens_per_microbatch: 8192, lr: 5.0e-7, schedule: cosine, warmup_steps: 20, val_every: 100}
preference: {loss: dpo, beta: 0.1}
output: runs/dpo
