# GSM8K, on 64 nodes that both train and sample. The FP8 weights are read as bf16, so an engine spans eight nodes.
# mcore-rl plan examples/grpo_deepseek_v3.yaml --gpus 512 --host-memory 512
model: {path: deepseek-ai/DeepSeek-V3}
data:
  train: data/gsm8k/train.jsonl  # from examples/prepare_gsm8k.py
  val: data/gsm8k/test.jsonl
  max_length: 1024
parallel: {tp: 2, pp: 16, ep: 8}
train: {steps: 200, lr: 1.0e-6, val_every: 20, batch_size: 512, tokens_per_microbatch: 4096, recompute: full}
rollout: {n: 8, max_new_tokens: 1024, tp: 8, pp: 8, expert_parallel: true, gpu_memory: 0.45, max_sequences: 256}
algorithm: {correction: truncate}
reward: {function: gsm8k}
output: runs/grpo-deepseek-v3
