"""A real Slurm on two hosts made of namespaces, joined by a veth pair and to nothing else.

The hosts share this machine's files, but each has its own processes, name, /dev/shm and temporary folder.
Nothing has a name outside them, and all of it ends with the process that made it.
"""

import os
import secrets
import shutil
import subprocess
import sys
import time
from pathlib import Path

import psutil
import pytest

ROOT = Path(__file__).parents[3]
ADDRESSES = {"node1": "10.213.0.1", "node2": "10.213.0.2"}
PATH = f"{Path(sys.executable).parent}:{os.environ['PATH']}:/usr/sbin"
CONFIG = """
ClusterName=test
SlurmctldHost=node1(10.213.0.1)
SlurmUser=root
StateSaveLocation=/run/slurmctld
SlurmdSpoolDir=/run/slurmd
SlurmctldLogFile={folder}/slurmctld.log
SlurmdLogFile={folder}/slurmd-%n.log
MailProg=/bin/true
ProctrackType=proctrack/linuxproc
TaskPlugin=task/none
SelectType=select/cons_tres
GresTypes=gpu
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=2,batch_sched_delay=0
SlurmdTimeout=30
ReturnToService=2
KillWait=60
NodeName=node[1-2] NodeAddr=10.213.0.[1-2] CPUs=4 RealMemory=8000 Gres=gpu:1
PartitionName=all Nodes=ALL Default=YES
"""


def require_slurm():
    programs = ("slurmctld", "slurmd", "sbatch", "munged", "ip", "unshare", "nsenter")
    if missing := [name for name in programs if not shutil.which(name, path=PATH)]:
        pytest.skip(f"needs Debian's slurm-wlm, munge and iproute2, but {missing[0]} is missing")
    if os.geteuid() or subprocess.run(["unshare", "--net", "--pid", "--mount", "--fork", "true"]).returncode:
        pytest.skip("needs root, to make namespaces")


class Hosts:
    def __init__(self, folder):
        self.folder, self._networks, self._hosts = folder, {}, {}
        local = "SLURM", "RAY_", "GLOO_", "NCCL_"  # a test that trains in this process keeps the last two on loopback
        self.environment = {name: value for name, value in os.environ.items() if not name.startswith(local)}
        self.environment |= {"PATH": PATH, "SLURM_CONF": f"{folder}/slurm.conf", "TMPDIR": "/run/tmp"}
        self.environment |= {"CUDA_VISIBLE_DEVICES": "", "HF_HUB_OFFLINE": "1", "OMP_NUM_THREADS": "1"}

    def start(self):
        files = {
            "slurm.conf": CONFIG.format(folder=self.folder),
            "gres.conf": "Name=gpu File=/dev/zero Flags=no_gpu_env\n",  # a GPU that only Slurm believes in
            "cgroup.conf": "CgroupPlugin=cgroup/v1\n",  # the second version would call on systemd
            "munge.key": secrets.token_hex(64),
        }
        for name, text in files.items():
            (self.folder / name).write_text(text)
        (self.folder / "munge.key").chmod(0o600)
        for name in ADDRESSES:
            self._networks[name] = self._hold("unshare", "--net", "sh", "-c", "echo up; cat")
        self._ip("node1", f"link add eth0 type veth peer name eth0 netns {self._networks['node2'].pid}")
        for name, address in ADDRESSES.items():
            self._ip(name, f"address add {address}/24 dev eth0")
            self._ip(name, "link set lo up")
        for name in ADDRESSES:
            self.boot(name)

    def boot(self, name):
        names = {"localhost": "127.0.0.1"} | ADDRESSES | {name: "127.0.1.1"}  # its own as Debian has it
        (self.folder / f"hosts-{name}").write_text("".join(f"{address} {one}\n" for one, address in names.items()))
        self._ip(name, "link set eth0 up")
        own = ["unshare", "--uts", "--ipc", "--pid", "--mount-proc", "--fork", "--kill-child"]
        self._hosts[name] = self._hold(
            *self._in_network(name), *own, ROOT / "tests/integration/cluster/boot.sh", name, self.folder
        )

    def cut_the_power(self, name):
        """Its peers hear nothing of it, not even that its connections have closed."""
        self._ip(name, "link set eth0 down")
        self._end(self._hosts.pop(name))

    def close(self):
        for holder in (*self._hosts.values(), *self._networks.values()):
            self._end(holder)

    def processes(self, name):
        return psutil.Process(self._hosts[name].pid).children(recursive=True)

    def run(self, *command, on="node1", **environment):
        enter = ["nsenter", "--all", f"--target={self.processes(on)[0].pid}", f"--wdns={self.folder}"]
        done = subprocess.run(
            [*enter, *map(str, command)], env=self.environment | environment, text=True, capture_output=True
        )
        assert not done.returncode, done.stderr
        return done.stdout.strip()

    def _in_network(self, name):
        return ["nsenter", "--net", f"--target={self._networks[name].pid}"]

    def _ip(self, name, words):
        subprocess.run([*self._in_network(name), "ip", *words.split()], env=self.environment, check=True)

    def _hold(self, *command):
        holder = subprocess.Popen(command, env=self.environment, stdin=subprocess.PIPE, stdout=subprocess.PIPE)
        assert holder.stdout.readline() == b"up\n"
        return holder

    def _end(self, holder):
        holder.stdin.close()
        holder.stdout.close()
        holder.wait(60)


class Job:
    """One of the shipped scripts, submitted for both hosts."""

    def __init__(self, hosts, script, *arguments, minutes=60, **environment):
        self.hosts = hosts
        options = ["--parsable", "--nodes=2", "--gpus-per-node=1", f"--time={minutes}"]
        self.id = hosts.run("sbatch", *options, ROOT / "examples" / script, *arguments, **environment)

    @property
    def output(self):
        path = self.hosts.folder / f"slurm-{self.id}.out"
        return path.read_text(errors="replace") if path.exists() else ""

    def field(self, name):
        words = self.hosts.run("scontrol", "--oneliner", "show", "job", self.id).split()
        return next(word.partition("=")[2] for word in words if word.startswith(f"{name}="))

    def until(self, condition, *states):
        """Fails if the job ends, or is requeued, first."""
        while True:
            state, restarts = self.field("JobState"), self.field("Restarts")
            if condition():
                return self
            expected = ("RUNNING", "COMPLETING", *states)
            assert state in expected or (state, restarts) == ("PENDING", "0"), f"{state}\n{self.output}"
            time.sleep(1)

    def reaches(self, state):
        return self.until(lambda: self.field("JobState") == state)

    def is_requeued(self, times):
        return self.until(lambda: (self.field("JobState"), self.field("Restarts")) == ("PENDING", str(times)))

    def start_again(self, minutes=60):
        """Slurm would have a requeued job wait for two minutes."""
        time.sleep(2)  # a node refuses a job that starts in the second in which it was killed
        self.hosts.run("scontrol", "update", f"JobId={self.id}", "StartTime=now", f"TimeLimit={minutes}")
        return self.until(lambda: self.field("JobState") == "RUNNING", "PENDING")
