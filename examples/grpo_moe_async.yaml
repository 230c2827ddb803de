# GSM8K: two nodes train while two sample. Needs ray.address, or slurm_rl.sh.
# mcore-rl plan examples/grpo_moe_async.yaml --gpus 32
model: {path: Qwen/Qwen3.5-35B-A3B}
data:
  train: data/gsm8k/train.jsonl  # from examples/prepare_gsm8k.py
  val: data/gsm8k/test.jsonl
  max_length: 1024
  enable_thinking: false
parallel: {pp: 2, ep: 8}
train:
  steps: 200
  batch_size: 128
  tokens_per_microbatch: 8192
  recompute: full
  optimizer_on_host: false
  lr: 1.0e-6
  save_every: 50
  val_every: 20
rollout:
  n: 8
  max_new_tokens: 1024
  colocate: false
  engines: 8
  tp: 2
  expert_parallel: true
  gpu_memory: 0.85
  max_staleness: 1
algorithm: {router_replay: true}
reward: {function: gsm8k}
output: runs/grpo-moe-async
