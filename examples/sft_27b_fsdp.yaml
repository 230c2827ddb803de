# One node, without TP.
# mcore-rl plan examples/sft_27b_fsdp.yaml --gpus 8
model: {path: Qwen/Qwen3.5-27B}
data: {train: data/train.jsonl, max_length: 8192}
parallel: {fsdp: true}
train: {epochs: 2, batch_size: 128, tokens_per_microbatch: 8192, recompute: auto, lr: 1.0e-5, schedule: cosine, warmup_steps: 20}
output: runs/sft-27b
