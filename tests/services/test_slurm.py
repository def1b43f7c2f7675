"""`onward submit` under a real Slurm of one node, on loopback."""

import getpass
import os
import re
import shutil
import socket
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import pytest
import troubles
from helpers import assert_same_run, command, launch, report

pytestmark = pytest.mark.services

JOB = troubles.__file__
CONF = """
ClusterName=test
SlurmctldHost=localhost(127.0.0.1)
SlurmctldPort={ports[0]}
SlurmdPort={ports[1]}
CommunicationParameters=NoInAddrAny,NoCtldInAddrAny
SlurmUser={user}
SlurmdUser={user}
AuthInfo=socket={folder}/munge.sock
StateSaveLocation={folder}
SlurmdSpoolDir={folder}/node
SlurmctldPidFile={folder}/controller.pid
SlurmdPidFile={folder}/node.pid
ProctrackType=proctrack/linuxproc
SelectType=select/cons_tres
SelectTypeParameters=CR_CPU
SlurmdParameters=config_overrides
SchedulerParameters=sched_interval=1,batch_sched_delay=0
ReturnToService=2
MailProg=/bin/true
KillWait=10
NodeName=localhost NodeAddr=127.0.0.1 CPUs=8
PartitionName=p Nodes=ALL Default=YES
"""


def slurm(*arguments):
    return subprocess.run(list(map(str, arguments)), capture_output=True, text=True, check=False).stdout


def wait_for(condition, seconds=240, logs=Path()):
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, "\n".join(path.read_text() for path in logs.glob("*.out"))
        time.sleep(0.3)
    return found


@pytest.fixture(scope="module", autouse=True)
def _cluster():
    daemons = []
    with tempfile.TemporaryDirectory() as folder, pytest.MonkeyPatch.context() as patch:
        patch.setenv("PATH", f"{os.environ['PATH']}:/usr/sbin")
        assert shutil.which("slurmctld"), "Slurm is not installed; see docs/development.md"
        servers = [socket.create_server(("127.0.0.1", 0)) for _ in range(2)]
        ports = [server.getsockname()[1] for server in servers]
        for server in servers:
            server.close()
        Path(folder, "slurm.conf").write_text(CONF.format(folder=folder, ports=ports, user=getpass.getuser()))
        patch.setenv("SLURM_CONF", f"{folder}/slurm.conf")
        subprocess.run(["mungekey", "-c", "-k", f"{folder}/key"], check=True)
        munge = "munged -F -f --key-file=key --socket={0}/munge.sock --pid-file=munge.pid --seed-file=seed"
        try:
            for line in (munge, "slurmctld -D", "slurmd -D -N localhost"):
                with Path(folder, "daemons.out").open("a") as log:
                    daemons.append(subprocess.Popen(line.format(folder).split(), cwd=folder, stdout=log, stderr=log))
                wait_for(Path(folder, "munge.sock").exists)
            wait_for(lambda: slurm("sinfo", "-h", "-o", "%D %t").split() == ["1", "idle"], 20, Path(folder))
            yield
            slurm("scancel", "--me")
            wait_for(lambda: not slurm("squeue", "-h"))
        finally:
            for daemon in reversed(daemons):
                daemon.kill()
                daemon.wait()


def submit(*arguments):
    result = command("submit", JOB, *arguments)
    assert result.code == 0, result.err
    return int(result.out)


def fact(job, name):
    return re.search(rf"\b{name}=(\S+)", slurm("scontrol", "show", "job", job))[1]


def release(job, *changes):
    """Start a requeued job, which Slurm would hold for two minutes.

    slurmd revoked the job's credentials at the requeue, and counts in whole seconds. It takes a launch in that
    same second for the old one, and the job fails with no output.
    """
    time.sleep(1.1)
    slurm("scontrol", "update", f"JobId={job}", "StartTime=now", *changes)


def ending_of(job):
    """Its state and how often it was requeued."""

    def ended():
        if (state := fact(job, "JobState")) == "PENDING" and fact(job, "Reason") == "BeginTime":
            release(job)
        return state not in ("PENDING", "RUNNING", "COMPLETING") and state

    return wait_for(ended), int(fact(job, "Restarts"))


def test_one_submit_finishes_a_job_of_two_allocations_and_redoes_nothing(monkeypatch):
    assert launch("run", JOB, "job.run_dir=reference", "--nproc", 2).code == 0
    monkeypatch.setenv("PACE", "1.5")
    name = "a b'c\"d $(touch pwned) #\\%j"
    job = submit("job.resume=never", "--time=1", "--nproc", 2, "--job-name", name)
    assert slurm("squeue", "-h", "-j", job, "-o", "%j") == f"{name}\n"
    state, requeues = ending_of(job)
    found = report("job/version_0")
    assert (state, requeues >= 1, found["lost_iterations"]) == ("COMPLETED", True, 0)
    assert [each["end_reason"] for each in found["attempts"]] == ["time_limit"] * requeues + ["finished"]
    assert_same_run("job/version_0", "reference")
    assert Path(f"slurm-{job}.out").read_text().count("the Slurm allocation leaves") == requeues + 1
    assert {path.name for path in Path().iterdir()} == {"job", "reference", f"slurm-{job}.out", f"slurm-{job}.sh"}


def test_a_kill_is_requeued_and_an_error_that_repeats_is_not(monkeypatch):
    monkeypatch.setenv("TROUBLES", "kill@6/1 kill@10/0 raise@14/1!")
    assert ending_of(job := submit("--nproc=2", "--max-restarts", 1)) == ("FAILED", 1)
    assert [each["end_reason"] for each in report("job")["attempts"]] == ["crashed", "crashed", "error", "error"]
    assert "not requeued: the failure would come again" in Path(f"slurm-{job}.out").read_text()


def test_a_job_that_saves_nothing_does_not_loop(monkeypatch):
    monkeypatch.setenv("TROUBLES", "kill@1 kill@2")
    assert ending_of(job := submit("--max-restarts", 0)) == ("FAILED", 1)
    assert "2 allocations in a row saved nothing" in Path(f"slurm-{job}.out").read_text()


def test_a_job_that_overruns_is_requeued_and_one_that_is_cancelled_is_not(monkeypatch):
    monkeypatch.setenv("TROUBLES", "spin@6 sleep@10")
    monkeypatch.setenv("SLOW", "3")
    job = submit("--time=5")
    wait_for(Path("struck-spin-6").exists)
    slurm("scontrol", "update", f"JobId={job}", "EndTime=now+1")
    wait_for(lambda: fact(job, "JobState") == "PENDING")
    release(job, "TimeLimit=5")
    wait_for(Path("struck-sleep-10").exists)
    slurm("scancel", job)
    assert ending_of(job) == ("CANCELLED", 1)
    assert (report("job")["status"], report("job")["iteration"]) == ("stopped", 10)


def test_srun_starts_a_rank_or_a_supervisor_in_each_task(monkeypatch):
    line = ["srun", "--ntasks=2", sys.executable, "-m", "onward", "run", JOB]
    assert subprocess.run([*line, "job.run_dir=ranks"], check=False).returncode == 0
    monkeypatch.setenv("TROUBLES", "kill@6/1")
    assert subprocess.run([*line, "--nnodes=2", "--max-restarts=1"], check=False).returncode == 0
    assert [len(report("job")[key]) for key in ("ranks", "attempts")] == [2, 2]
    assert_same_run("job", "ranks")
