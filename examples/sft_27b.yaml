# One node. TP 8 is above the model's 4 KV heads.
# mcore-rl plan examples/sft_27b.yaml --gpus 8
model: {path: Qwen/Qwen3.5-27B}
data:
  train: data/train.jsonl
  max_length: 16384
parallel: {tp: 8}
train:
  epochs: 2
  batch_size: 128
  tokens_per_microbatch: 16384
  recompute: full
  optimizer_on_host: false
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 20
  save_every: 200
output: runs/sft-27b
