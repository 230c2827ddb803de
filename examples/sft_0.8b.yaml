# One GPU.
# mcore-rl plan examples/sft_0.8b.yaml --gpus 1
model: {path: Qwen/Qwen3.5-0.8B}
data:
  train: data/train.jsonl
  max_length: 16384
parallel: {}
train:
  epochs: 2
  batch_size: 64
  tokens_per_microbatch: 16384
  recompute: none
  optimizer_on_host: false
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 20
  save_every: 200
output: runs/sft-0.8b
