# 32 nodes. Every TP and EP group stays inside one.
# mcore-rl plan examples/sft_397b_a17b.yaml --gpus 256
model: {path: Qwen/Qwen3.5-397B-A17B}
data:
  train: data/train.jsonl
  max_length: 16384
parallel: {tp: 4, pp: 8, ep: 8}
train:
  epochs: 2
  batch_size: 1024
  tokens_per_microbatch: 16384
  recompute: full
  optimizer_on_host: false
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 20
  save_every: 200
output: runs/sft-397b-a17b
