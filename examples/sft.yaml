# Fine-tune Qwen3.5-4B on chats. Any key can be overridden: sft_torchrun.sh data.train=my.jsonl
# mcore-rl plan examples/sft.yaml --gpus 8
model: {path: Qwen/Qwen3.5-4B}
data: {train: data/train.jsonl, max_length: 8192}
train: {epochs: 2, batch_size: 128, tokens_per_microbatch: 8192, lr: 1.0e-5, schedule: cosine, warmup_steps: 20, save_every: 200}
output: runs/sft
