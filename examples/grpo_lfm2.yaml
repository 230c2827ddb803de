# GSM8K, on one GPU.
# mcore-rl plan examples/grpo_lfm2.yaml --gpus 1
model: {path: LiquidAI/LFM2.5-350M}
data:
  train: data/gsm8k/train.jsonl  # from examples/prepare_gsm8k.py
  val: data/gsm8k/test.jsonl
  max_length: 1024
train: {steps: 200, lr: 1.0e-6, val_every: 20, batch_size: 64}
rollout: {n: 8, max_new_tokens: 1024}
reward: {function: gsm8k}
output: runs/grpo-lfm2
