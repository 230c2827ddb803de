# After image_sft.yaml. The environment answers the first turn with a picture, and gives all the reward.
# mcore-rl plan examples/image_grpo.yaml model.path=Qwen/Qwen3.5-0.8B --gpus 1
model: {path: runs/image-sft/hf}
data: {train: data/pictures/rl.jsonl, enable_thinking: false, max_length: 1024}
train: {steps: 10, batch_size: 8, lr: 2.0e-6}
rollout: {n: 8, max_turns: 2, max_new_tokens: 256, environment: "examples/pictures.py:Cards"}
reward: {function: none}
output: runs/image-grpo
