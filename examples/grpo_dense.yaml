# GRPO on GSM8K. The engines share the trainer's GPUs, and sleep while it updates.
model: {path: Qwen/Qwen3.5-4B}
data: {train: data/gsm8k/train.jsonl, val: data/gsm8k/test.jsonl, max_length: 1024, enable_thinking: false}
train: {steps: 200, batch_size: 64, lr: 1.0e-6, save_every: 50, val_every: 20}
rollout: {n: 8, max_new_tokens: 1024}
reward: {function: gsm8k}
output: runs/grpo-dense
