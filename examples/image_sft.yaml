# First: python examples/pictures.py data/pictures
# mcore-rl plan examples/image_sft.yaml --gpus 1
model: {path: Qwen/Qwen3.5-0.8B}
data: {train: data/pictures/sft.jsonl, enable_thinking: false, max_length: 1024}
train: {steps: 40, batch_size: 16, lr: 5.0e-5, warmup_steps: 5, vision_tower: trained}
output: runs/image-sft
