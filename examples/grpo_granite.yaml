# GSM8K, on one node.
# mcore-rl plan examples/grpo_granite.yaml --gpus 8
model: {path: ibm-granite/granite-4.0-h-tiny}
data:
  train: data/gsm8k/train.jsonl  # from examples/prepare_gsm8k.py
  val: data/gsm8k/test.jsonl
  max_length: 1024
parallel: {ep: 8}
train: {steps: 200, lr: 1.0e-6, val_every: 20, batch_size: 64, tokens_per_microbatch: 4096, recompute: full}
rollout: {n: 8, max_new_tokens: 1024, max_sequences: 256}
algorithm: {router_replay: true}
reward: {function: gsm8k}
output: runs/grpo-granite
