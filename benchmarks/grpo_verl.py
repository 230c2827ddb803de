"""verl's side of benchmarks.grpo, which starts it with verl's packages and in a network namespace of its own.

It has its faster choices: Liger, the fused head, no recomputation, no sleep, and no pass for old log-probabilities.
flash-attn has no wheel for this torch, so attention is SDPA and micro-batches are padded. It has not run beside this
vLLM. Like TRL it needs the whole card, and it needs its own versions of some packages:

    uv pip install --no-deps --target FOLDER verl==0.9.1 transformers==5.10.4 tokenizers==0.22.2 omegaconf==2.3.1 \\
        'tensordict==0.10.*' TransferQueue hydra-core codetiming torchdata pyvers pylatexenc orjson zipp \\
        antlr4-python3-runtime==4.9.3 importlib_metadata
"""

import fcntl
import json
import os
import socket
import struct
import sys
from contextlib import AbstractContextManager, ExitStack
from pathlib import Path
from statistics import fmean
from typing import Any

import psutil

from benchmarks.turns import Turn, busy_share
from mcore_rl.distributed.ray import cluster
from mcore_rl.inference.vllm.environment import ENVIRONMENT

SIOCSIFFLAGS, IFF_UP = 0x8914, 1


def settings(folder: Path, job: dict[str, Any]) -> list[str]:
    batch, n = len(job["questions"]), job["n"]
    data = {"train_files": folder / "rows.jsonl", "val_files": folder / "rows.jsonl", "train_batch_size": batch}
    data |= {"max_prompt_length": 256, "max_response_length": job["longest"], "dataloader_num_workers": 0}
    model = {"path": job["model"], "use_remove_padding": False, "enable_gradient_checkpointing": job["recomputes"]}
    model |= {"use_liger": True, "use_fused_kernels": True, "fused_kernel_options.impl_backend": "liger"}
    actor = {"strategy": "fsdp2", "ppo_mini_batch_size": batch, "ppo_micro_batch_size_per_gpu": job["rows"]}
    actor |= {"fsdp_config.reshard_after_forward": False, "fsdp_config.use_no_sync_for_gradient_accumulation": True}
    rollout = {"name": "vllm", "n": n, "tensor_model_parallel_size": 1, "ignore_eos": True, "free_cache_engine": False}
    rollout |= {"max_num_seqs": batch * n, "max_model_len": 2 * job["longest"], "gpu_memory_utilization": 0.1}
    rollout |= {"log_prob_micro_batch_size_per_gpu": 2 * n, "agent.default_agent_loop": "limited"}
    rollout |= {"agent.agent_loop_config_path": folder / "agent.yaml"}
    vllm = {"kv_cache_memory_bytes": job["cache_bytes"], "gdn_prefill_backend": "triton", "language_model_only": True}
    trainer = {"n_gpus_per_node": 1, "total_training_steps": job["steps"], "val_before_train": False}
    sections = {
        "data": data,
        "+data.apply_chat_template_kwargs": {"enable_thinking": False},
        "algorithm": {"adv_estimator": "grpo", "rollout_correction.bypass_mode": True},
        "actor_rollout_ref.model": model,
        "+actor_rollout_ref.model.override_config": {"attn_implementation": "sdpa"},
        "actor_rollout_ref.actor": actor,
        "actor_rollout_ref.rollout": rollout,
        "+actor_rollout_ref.rollout.engine_kwargs.vllm": vllm,
        "reward.custom_reward_function": {"path": Path(__file__).with_name("reward.py"), "name": "reward"},
        "trainer": trainer | {"logger": "[file]", "resume_mode": "disable"},
    }
    return [f"{section}.{key}={value}" for section, keys in sections.items() for key, value in keys.items()]


def configure(folder: Path, job: dict[str, Any]) -> Any:
    from hydra import compose, initialize_config_module

    with (folder / "rows.jsonl").open("w") as rows:
        for index, question in enumerate(job["questions"]):
            extra = {"index": index, "lengths": job["lengths"][index * job["n"] :][: job["n"]]}
            row = {"prompt": [{"role": "user", "content": question}], "data_source": "gsm8k", "extra_info": extra}
            print(json.dumps(row | {"reward_model": {"ground_truth": ""}}), file=rows)
    (folder / "agent.yaml").write_text("- {name: limited, _target_: benchmarks.verl_agent.Limited}")
    with initialize_config_module("verl.trainer.config", version_base=None):
        return compose("ppo_trainer", settings(folder, job))


def connected(config: Any) -> AbstractContextManager[None]:
    """Starts Ray as we do, with the cores and the variables that verl's own start would give it."""
    import ray
    from verl.trainer.constants_ppo import get_ppo_ray_runtime_env

    os.environ |= get_ppo_ray_runtime_env(config)["env_vars"]
    init = ray.init
    ray.init = lambda *address, **options: init(*address, **options | {"num_cpus": 16, "object_store_memory": 2**32})
    return cluster.connected(None, gpus=1)


def main(folder: Path) -> None:
    if not psutil.net_if_stats()["lo"].isup:
        with socket.socket() as any_socket:
            fcntl.ioctl(any_socket, SIOCSIFFLAGS, struct.pack("16sH22x", b"lo", IFF_UP))
    os.environ |= cluster.QUIET | cluster.LOOPBACK | ENVIRONMENT
    os.environ |= {"GLOO_SOCKET_IFNAME": "lo", "NCCL_SOCKET_IFNAME": "lo"}
    os.environ |= {"VERL_FILE_LOGGER_PATH": str(log := folder / "metrics.jsonl"), "VLLM_DISABLE_COMPILE_CACHE": "0"}
    turn, results = Turn(), {}
    from verl.trainer.main_ppo import TaskRunnerV1
    from verl.trainer.ppo.v1.trainer_sync import PPOTrainerSync

    config = configure(folder, json.loads((folder / "job.json").read_text()))
    with connected(config), ExitStack() as watching:
        PPOTrainerSync.on_train_begin = lambda _: turn.wait()
        PPOTrainerSync.on_step_begin = lambda own: own.global_steps == 2 and watching.enter_context(busy_share(results))
        PPOTrainerSync._shutdown_dump_executor = lambda _: watching.close()  # the last step has ended
        TaskRunnerV1.__ray_actor_class__().run(config)
    steps = [json.loads(line)["data"] for line in log.read_text().splitlines()][1:]
    names = [name for name in steps[0] if name.startswith("timing_s/") and name.count("/") == 1]
    results |= {name: fmean(step[name] for step in steps) for name in [*names, "response_length/mean"]}
    (folder / "results.json").write_text(json.dumps(results | {"seconds": results.pop("timing_s/step")}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
