# GSM8K, on two nodes that both train and sample. Each node holds one pipeline stage with all of its experts.
# sbatch --nodes 2 examples/slurm_rl.sh examples/grpo_35b_a3b.yaml, or set ray.address.
# mcore-rl plan examples/grpo_35b_a3b.yaml --gpus 16 --host-memory 512
model: {path: Qwen/Qwen3.5-35B-A3B}
data:
  train: data/gsm8k/train.jsonl  # from examples/prepare_gsm8k.py
  val: data/gsm8k/test.jsonl
  max_length: 1024
  enable_thinking: false
parallel: {pp: 2, ep: 8}
train:
  steps: 200
  batch_size: 128
  tokens_per_microbatch: 8192
  recompute: selective
  optimizer_on_host: false
  lr: 1.0e-6
  save_every: 50
  val_every: 20
rollout: {n: 8, max_new_tokens: 1024, tp: 2, expert_parallel: true, gpu_memory: 0.7, max_sequences: 256}
algorithm: {router_replay: true, correction: truncate}
reward: {function: gsm8k}
output: runs/grpo-35b-a3b
