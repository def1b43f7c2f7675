"""A background save holds its own iteration's state, and takes little memory."""

from pathlib import Path

import pytest
import torch
from gpu_jobs import DEEP_NET_BYTES, deep_net, keep_busy, peak_of, small
from helpers import train
from jobs import step

from onward import Callback
from onward import LazyCall as L
from onward.checkpoint.format import Snapshot, read_state
from onward.checkpoint.staging import Stager
from onward.runs.checkpoints import list_checkpoints

pytestmark = pytest.mark.gpu


def clamping_step(model, batch):
    """It changes a weight in the forward pass, in a way that torch cannot see."""
    model[0].weight.data.mul_(0.99)
    return step(model, batch)


class Backlog(Callback):
    """Keeps the GPU behind the host, so that a save is written too early if it can be."""

    def on_before_save(self, ctx):
        keep_busy()


def test_a_background_save_equals_a_blocking_one():
    def states(name, in_background):
        config = small(name, ema={"beta": 0.5}, callbacks={"backlog": Backlog()})
        config.step, config.checkpoint = clamping_step, {"keep_every": 2, "async_save": in_background}
        train(config)
        found = [read_state(each, torch.device("cpu")) for each in list_checkpoints(Path(name, "checkpoints"))]
        return [(each["model"], each["ema"], each["optimizers"]["default"]["state"]) for each in found]

    background = states("background", True)
    assert len(background) >= 6
    torch.testing.assert_close(background, states("blocking", False), rtol=0, atol=0)


@pytest.mark.parametrize("frozen", [True, False])
def test_a_background_save_needs_no_more_gpu_memory_than_training(frozen):
    def peak(name, **checkpoint):
        config = small(name, max_iter=4, run_validation=False)
        config.model, config.checkpoint = L(deep_net)(frozen=frozen), {"early_sanity_check": -1, **checkpoint}
        return peak_of(config)

    assert peak("never") + DEEP_NET_BYTES / 16 >= peak("saving", save_iter=2)


def test_the_pinned_memory_is_one_arena_of_the_states_size():
    sizes = [(1 << 20) + 1, (1 << 19) + 3, 7, 0]  # torch's own allocator would nearly double the first two.
    live = {str(size): torch.rand(size, device="cuda") for size in sizes}
    live["turned"] = torch.rand(3, 5, device="cuda").T.bfloat16()
    stager = Stager()
    first, second = stager.stage(Snapshot({}, live)), stager.stage(Snapshot({}, live))
    second.wait()
    (arena,) = {
        (each.untyped_storage().data_ptr(), each.untyped_storage().nbytes())
        for snapshot in (first, second)
        for each in snapshot.tensors.values()
    }
    assert arena[1] <= 1.05 * first.size_bytes
    assert second.tensors["7"].is_pinned() or not torch.backends.cuda.is_built()
    torch.testing.assert_close(second.tensors, live, rtol=0, atol=0, check_device=False)
    stager.close()
