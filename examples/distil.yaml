# On-policy distillation, on one node. The teacher's scores are the whole signal.
# mcore-rl plan examples/distil.yaml --gpus 8
model: {path: Qwen/Qwen3.5-0.8B}
teacher: {path: Qwen/Qwen3.5-9B}
data: {train: data/prompts.jsonl, max_length: 1024}
train: {steps: 200, batch_size: 256, lr: 1.0e-5}
rollout: {n: 2, max_new_tokens: 2048}
reward: {function: none}
output: runs/distil
