# One node, with the optimizer's 387 GiB in host memory.
# mcore-rl plan examples/sft_35b_a3b.yaml --gpus 8 --host-memory 512
model: {path: Qwen/Qwen3.5-35B-A3B}
data:
  train: data/train.jsonl
  max_length: 16384
parallel: {ep: 8}
train:
  epochs: 2
  batch_size: 128
  tokens_per_microbatch: 16384
  recompute: full
  optimizer_on_host: true
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 20
  save_every: 200
output: runs/sft-35b-a3b
