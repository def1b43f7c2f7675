"""A run on a GPU goes on with the same bits, in no more memory than it trained in."""

from pathlib import Path

import pytest
from gpu_jobs import DEEP_NET_BYTES, deep_net, log_of, noise_from_the_gpu, normed_net, peak_of, small, transformer
from helpers import assert_same_run, command, launch, report, train, train_to_the_end
from jobs import Points, StopAt
from torch import nn
from torch.utils.data import DataLoader

from onward import Callback
from onward import LazyCall as L

pytestmark = pytest.mark.gpu
hardware = pytest.mark.hardware


@pytest.mark.parametrize(
    "settings",
    [
        pytest.param("", id="eager"),
        pytest.param("precision='bf16'", id="bf16"),
        pytest.param("precision='fp16', grad_scaler_args={'init_scale': 2.0**22, 'growth_interval': 3}", id="fp16"),
        pytest.param("precision='bf16', compile=True", id="compiled", marks=hardware),
    ],
)
def test_a_signal_and_a_kill_change_no_bit_by_default(settings):
    Path("job.py").write_text(f"from gpu_jobs import *\nconfig = unlucky({settings})\n")
    assert (done := command("run", "job.py", "job.run_dir=reference")).code == 0, done.err
    assert (done := launch("run", "job.py", MISFORTUNE="SIGTERM@6")).code == 75, done.err
    assert launch("run", "job.py", MISFORTUNE="SIGKILL@14", LINGER="1").code == -9
    assert (done := command("run", "job.py")).code == 0, done.err
    assert_same_run("job", "reference")
    assert [each["end_reason"] for each in report("job")["attempts"]] == ["signal", "crashed", "finished"]
    assert "no deterministic kernel" not in log_of("reference")


@pytest.mark.parametrize("precision", ["fp32", "bf16"])
def test_auto_takes_the_kernels_of_the_strict_mode(precision):
    for mode in ("auto", True):
        train(transformer(str(mode), precision=precision, deterministic=mode))
    assert_same_run("auto", "True")


@hardware
def test_an_operation_without_a_kernel_is_named_once_and_trained():
    def pooled(model, batch):
        return nn.functional.adaptive_avg_pool2d(model(batch[0]).expand(1, -1, 7), 3).square().mean()

    config = small()
    config.step = pooled
    assert train(config).status == "finished"
    assert log_of("job").count("torch has no deterministic kernel for adaptive_avg_pool2d_backward") == 1
    assert "exact" not in log_of("job").partition("attempt 1")[2]


def resumed_like_unbroken(change, **trainer):
    def make(name, *stops):
        change(config := small(name, callbacks={"stop": StopAt(*stops)}, **trainer))
        return config

    train(make("reference"))
    assert train_to_the_end(lambda _: make("job", 5)) == 2
    assert_same_run("job", "reference")


@pytest.mark.parametrize("workers", [{}, {"num_workers": 1, "multiprocessing_context": "spawn"}], ids=["none", "spawn"])
def test_what_a_fetch_draws_on_the_gpu(workers):
    def change(config):
        config.dataloader_train = DataLoader(Points(), batch_size=4, collate_fn=noise_from_the_gpu, **workers)

    resumed_like_unbroken(change)


class Recurrent(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.LSTM(4, 8, num_layers=2, dropout=0.5)

    def forward(self, inputs):
        return self.layers(inputs[:, None])[0].sum(-1)


@hardware
def test_the_dropout_of_cudnns_lstm():
    resumed_like_unbroken(lambda config: setattr(config, "model", L(Recurrent)()))


class Remembering(nn.Module):
    def __init__(self):
        super().__init__()
        self.net, self.memory = normed_net(), None

    def forward(self, inputs):
        if self.training:
            self.memory = inputs.mean(0) if self.memory is None else (self.memory + inputs.mean(0)) / 2
        return self.net(inputs if self.memory is None else inputs + self.memory)

    def get_extra_state(self):
        return {"memory": self.memory}

    def set_extra_state(self, state):
        self.memory = state["memory"]


class Tally(Callback):
    def __init__(self):
        self.state = {}

    def on_after_update(self, ctx):
        weight = ctx.model.net[0].weight.detach()
        self.state = {"gpu": self.state.get("gpu", 0) + weight, "cpu": self.state.get("cpu", 0) + weight.cpu()}
        ctx.log(**{key: each.sum() for key, each in self.state.items()})

    def state_dict(self):
        return self.state

    def load_state_dict(self, state):
        self.state = state


def test_the_users_own_state_comes_back_to_its_device():
    def change(config):
        config.model, config.trainer.callbacks["tally"] = L(Remembering)(), Tally()

    resumed_like_unbroken(change)


@pytest.mark.parametrize(("frozen", "ema"), [(True, False), (False, True)], ids=["frozen base", "AdamW and EMA"])
def test_loading_needs_no_more_memory_than_training(frozen, ema):
    def peak(name, length, **checkpoint):
        config = small(name, max_iter=length, ema=ema, run_validation=False)
        config.model, config.checkpoint = L(deep_net)(frozen=frozen), {"early_sanity_check": -1, **checkpoint}
        return peak_of(config)

    peak("warm-up", 1)  # cuBLAS keeps the workspaces that it takes.
    fresh = peak("job", 3)
    assert peak("job", 6) <= fresh + DEEP_NET_BYTES / 16
    assert peak("warm", 3, load_path="job") <= fresh + DEEP_NET_BYTES / 16


def test_a_run_whose_gpu_is_gone_waits_for_one():
    Path("job.py").write_text("from gpu_jobs import *\nconfig = small(max_iter=4)\n")
    assert command("run", "job.py").code == 0
    gone = launch("run", "job.py", "trainer.max_iter=8", CUDA_VISIBLE_DEVICES="")
    assert (gone.code, len(gone.err.splitlines())) == (2, 1)
    assert "this run trains on GPUs, and torch finds none" in gone.err
    assert command("run", "job.py", "trainer.max_iter=8", "trainer.device=cpu").code == 0
