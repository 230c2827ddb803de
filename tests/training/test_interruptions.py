"""Signals, dead ranks and full disks. Each rank runs the real loop, with an accident planted in rank 1."""

import os
import resource
import signal
from functools import partial

import pytest

from mcore_rl import sft
from mcore_rl.errors import RunError
from mcore_rl.launch import run_ranks
from tests.training.runs import assert_same_run, stopped_after

REAL_LOOP = sft.train


def loop_with(accident, job):
    import torch.distributed as dist

    if dist.get_rank() == 1:
        accident(job)
    REAL_LOOP(job)


def before(owner, name, action):
    real = getattr(owner, name)
    setattr(owner, name, lambda *args: (action(), real(*args))[1])


def terminate_in_a_step(job):
    before(job, "count_update", lambda: signal.raise_signal(signal.SIGTERM))


def die_while_saving(job):
    from mcore_rl.bridges.tensor_files import TensorWriter

    before(TensorWriter, "close", lambda: signal.raise_signal(signal.SIGKILL))


def run_out_of_space(job):
    """The system then refuses to let a file grow, as on a full disk."""
    before(job, "count_update", lambda: resource.setrlimit(resource.RLIMIT_FSIZE, (100_000, 100_000)))


@pytest.mark.parametrize(
    ("accident", "status", "message", "last"),
    [
        (terminate_in_a_step, 143, "Stopped after step 4, which is saved", "step-4"),
        (die_while_saving, 1, "Rank 1 was killed by SIGKILL", "step-3"),
        (run_out_of_space, 1, "Could not write the checkpoint", "step-3"),
    ],
)
def test_a_run_survives(unbroken, run, monkeypatch, capsys, accident, status, message, last):
    stopped_after(3, unbroken, run)
    with monkeypatch.context() as patch:
        patch.setattr(sft, "train", partial(loop_with, accident))
        assert run.train("dp=2") == status
    assert message in capsys.readouterr().err
    assert run.checkpoints()[-1] == last
    assert run.train_alone() == 0
    assert_same_run(run, unbroken)
    assert run.checkpoints() == [last, "step-5"]


def wait_for_rank_1(fate):
    import torch.distributed as dist

    if dist.get_rank() == 1:
        fate()
    dist.barrier()


@pytest.mark.parametrize(
    ("fate", "message"),
    [(partial(divmod, 1, 0), "(?s)Rank 1 failed.*ZeroDivisionError"), (partial(os._exit, 7), "Rank 1 exited .* 7")],
)
def test_a_dead_rank_ends_the_job_with_its_error(fate, message):
    with pytest.raises(RunError, match=message):
        run_ranks(3, wait_for_rank_1, fate)
