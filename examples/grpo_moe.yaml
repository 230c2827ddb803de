# GSM8K, on one node, with the optimizer's 387 GiB in host memory.
# mcore-rl plan examples/grpo_moe.yaml --gpus 8 --host-memory 512
model: {path: Qwen/Qwen3.5-35B-A3B}
data:
  train: data/gsm8k/train.jsonl  # from examples/prepare_gsm8k.py
  val: data/gsm8k/test.jsonl
  max_length: 1024
  enable_thinking: false
parallel: {ep: 8}
train:
  steps: 200
  batch_size: 128
  tokens_per_microbatch: 8192
  recompute: full
  optimizer_on_host: true
  lr: 1.0e-6
  save_every: 50
  val_every: 20
rollout: {n: 8, max_new_tokens: 1024, tp: 4, expert_parallel: true, gpu_memory: 0.5}
algorithm: {router_replay: true, correction: truncate}
reward: {function: gsm8k}
output: runs/grpo-moe
