import os
import subprocess
import sys

import pytest
import torch
from clocks import Clock, stop_any
from faults import Storage
from forking import ForkingPopen, start_autograd
from helpers import CHILDRENS_PATH
from hypothesis import HealthCheck, settings

from onward import telemetry

# One thread here and in every child, so that their results can be compared bit for bit.
os.environ["OMP_NUM_THREADS"] = "1"
torch.set_num_threads(1)
start_autograd()

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")


@pytest.fixture(autouse=True)
def _own_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(sys, "path", sys.path[:])
    monkeypatch.setenv("PYTHONPATH", CHILDRENS_PATH)


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu") and not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if item.get_closest_marker("hardware") and not torch.backends.cuda.is_built():
        pytest.skip("needs a real GPU")


@pytest.fixture(autouse=True, scope="session")
def _own_cache_folder(tmp_path_factory):
    os.environ["XDG_CACHE_HOME"] = str(tmp_path_factory.mktemp("cache"))


@pytest.fixture(autouse=True)
def _telemetry_ends_with_the_test():
    yield
    telemetry.configure(enabled=False)


@pytest.fixture(autouse=True)
def _time_and_storage_are_real_again():
    """Also after a config file that is meant for a child process has been loaded in this one."""
    sound = Storage()
    yield
    sound.mend()
    stop_any()


@pytest.fixture
def clock():
    """Onward's clock, which now moves only when the test advances it."""
    return Clock().start()


@pytest.fixture
def storage():
    """The disk that runs are written to, for planting faults."""
    return Storage()


@pytest.fixture
def forked(monkeypatch):
    """Python processes are forked from this one, unless it may have used CUDA, which a fork cannot."""
    if not torch.cuda.is_available():
        monkeypatch.setattr(subprocess, "Popen", ForkingPopen)


@pytest.fixture
def nodes():
    """Two network namespaces with a cable between them. Gives a function that runs Python in one."""
    if subprocess.run(
        ["unshare", "-rn", "ip", "link"], capture_output=True, check=False
    ).returncode and not os.environ.get("CI"):
        pytest.skip("needs network namespaces")
    holders = []

    def inside(node, *arguments):
        return ["nsenter", "-t", str(holders[node].pid), "-U", "-n", "--preserve-credentials", *map(str, arguments)]

    def hold(*prefix):
        holders.append(subprocess.Popen([*prefix, "sh", "-c", "echo; exec sleep 600"], stdout=subprocess.PIPE))
        holders[-1].stdout.readline()

    def python(node, *arguments, **environment):
        variables = {**os.environ, "GLOO_SOCKET_IFNAME": f"end{node}", **environment}
        pipes = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        return subprocess.Popen(inside(node, sys.executable, *arguments), env=variables, **pipes)

    try:
        hold("unshare", "-rn")
        hold(*inside(0, "unshare", "-n"))
        subprocess.run(
            inside(0, *f"ip link add end0 type veth peer name end1 netns {holders[1].pid}".split()), check=True
        )
        for node in range(2):
            script = f"ip addr add 10.77.0.{node + 1}/24 dev end{node} && ip link set end{node} up && ip link set lo up"
            subprocess.run(inside(node, "sh", "-c", script), check=True)
        yield python
    finally:
        for holder in holders:
            holder.kill()
            holder.communicate()
