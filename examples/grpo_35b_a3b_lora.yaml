# GSM8K, on one GPU. The adapters are on the experts too, and the trainer and the engine take turns with their bases.
# mcore-rl plan examples/grpo_35b_a3b_lora.yaml --gpus 1 --host-memory 128
model: {path: Qwen/Qwen3.5-35B-A3B}
lora: {rank: 16, base: fp8}
data:
  train: data/gsm8k/train.jsonl  # from examples/prepare_gsm8k.py
  val: data/gsm8k/test.jsonl
  max_length: 1024
  enable_thinking: false
train: {steps: 200, batch_size: 16, val_every: 20}
rollout: {n: 8, max_new_tokens: 1024}
reward: {function: gsm8k}
output: runs/grpo-35b-a3b-lora
