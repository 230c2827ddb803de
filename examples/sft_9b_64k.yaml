# Samples of 65,536 tokens, on one node.
# mcore-rl plan examples/sft_9b_64k.yaml --gpus 8
model: {path: Qwen/Qwen3.5-9B}
data:
  train: data/train.jsonl
  max_length: 65536
parallel: {tp: 2, cp: 2}
train:
  epochs: 2
  batch_size: 32
  tokens_per_microbatch: 65536
  recompute: full
  optimizer_on_host: false
  lr: 1.0e-5
  schedule: cosine
  warmup_steps: 20
  save_every: 200
output: runs/sft-9b-64k
