# GSM8K, on one node. The engines share the trainer's GPUs, and sleep while it updates.
# mcore-rl plan examples/grpo_dense.yaml --gpus 8
model: {path: Qwen/Qwen3.5-4B}
data:
  train: data/gsm8k/train.jsonl  # from examples/prepare_gsm8k.py
  val: data/gsm8k/test.jsonl
  max_length: 1024
  enable_thinking: false
parallel: {}
train:
  steps: 200
  batch_size: 128
  tokens_per_microbatch: 8192
  recompute: none
  optimizer_on_host: false
  lr: 1.0e-6
  save_every: 50
  val_every: 20
rollout: {n: 8, max_new_tokens: 1024, gpu_memory: 0.6}
algorithm: {advantage: grpo}
reward: {function: gsm8k}
output: runs/grpo-dense
