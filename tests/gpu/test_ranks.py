"""Two ranks over NCCL. On a machine with one GPU they share it, each posing as a host of its own."""

import json
import socket
from pathlib import Path

import pytest
import torch
from gpu_jobs import DEEP_NET_BYTES, deep_net, log_of
from gpu_ranks import LAYOUTS, laid_out
from helpers import assert_refused, assert_same_run, finish, history, launch, start_python, state_of, train
from safetensors.torch import save_file

pytestmark = pytest.mark.gpu


def start_ranks(*arguments):
    """With one GPU this is as under `srun --gpus-per-task=1`: rank 1 sees only a GPU 0."""
    with socket.create_server(("127.0.0.1", 0)) as free:
        shared = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(free.getsockname()[1]), "WORLD_SIZE": "2"}
    shared |= {"NCCL_IB_DISABLE": "1", "NCCL_SOCKET_IFNAME": "lo", "TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC": "500"}
    return [
        start_python("-m", "gpu_ranks", *arguments, **shared, RANK=rank, LOCAL_RANK=rank, NCCL_HOSTID=f"host-{rank}")
        for rank in "01"
    ]


def run_ranks(*arguments):
    ranks = start_ranks(*arguments)
    try:
        for done in (finish(each, timeout=140) for each in ranks):
            assert done.code == 0, done.err
    finally:
        for each in ranks:
            each.kill()


def read(name):
    return json.loads(Path(f"{name}.json").read_text())


@pytest.mark.parametrize("layout", LAYOUTS)
def test_a_layout_computes_what_one_process_does_and_resumes_exactly(layout):
    run_ranks("resumes", layout)
    assert_same_run("job", "reference")
    assert "with deterministic kernels" in log_of("job")
    train(laid_out("alone", dropout=0.0))
    torch.testing.assert_close(state_of("plain")["model"], state_of("alone")["model"], rtol=1e-4, atol=1e-5)
    torch.testing.assert_close(history("plain"), history("alone"), rtol=1e-4, atol=1e-5)


def test_ready_made_models_syncs_gathering_and_weights():
    run_ranks("details")  # It fails at a host sync in fp16.
    assert read("ready-made-0")["weights"] == read("ready-made-1")["weights"]
    assert read("ready-made-1")["device"] == f"cuda:{1 % torch.cuda.device_count()}"
    assert read("narrow-0")["dtypes"] == ["torch.bfloat16", "torch.float32"]  # The layers, and the head.
    assert read("wide-0")["dtypes"] == ["torch.float32"]
    torch.testing.assert_close(history("narrow"), history("wide"), rtol=0.02, atol=0)
    assert history("weightless")[3].keys() == {"iteration", "lr", "grad_norm"}


def test_loading_a_sharded_model_needs_no_more_memory_than_training():
    save_file(deep_net(frozen=True).state_dict(), "weights.safetensors")
    run_ranks("memory")
    fresh, resumed, warm = read("peaks-0")
    assert max(resumed, warm) <= fresh + DEEP_NET_BYTES / 16


@pytest.mark.hardware
def test_a_collective_whose_peer_is_lost_ends_the_rank():
    waiting, stalled = start_ranks("lost_peer")
    try:
        done = finish(waiting, timeout=140)
    finally:
        stalled.kill()
        stalled.communicate()
    assert done.code != 0
    assert "Timeout(ms)=5000" in done.err


def test_ranks_that_would_share_a_gpu_are_refused():
    Path("job.py").write_text("from gpu_jobs import *\nconfig = small()\n")
    assert_refused(launch("run", "job.py", "--nproc", 2, CUDA_VISIBLE_DEVICES="0"), "each rank needs a GPU of its own")
