# After image_sft.yaml. The environment answers the first turn with a picture, and gives all the reward.
model: {path: runs/image-sft/hf}
data: {train: data/pictures/rl.jsonl, enable_thinking: false, max_length: 1024}
train: {steps: 10, batch_size: 8, lr: 2.0e-6}
rollout: {n: 8, max_turns: 2, max_new_tokens: 256, environment: "examples/pictures.py:Cards"}
reward: {function: none}
output: runs/image-grpo
