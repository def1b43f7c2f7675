"""An iteration on a GPU computes what a plain loop does, and does not wait for the GPU."""

import gzip
import json
from collections import UserDict
from pathlib import Path

import pytest
import torch
from gpu_jobs import NoSyncs, keep_busy, log_of, ready_batches, small, spoilt_at, transformer, weighted_step
from helpers import history, report, state_of, train
from jobs import Points, net, step
from torch import nn
from torch.utils.data import DataLoader, IterableDataset, default_collate

from onward import LazyCall as L
from onward import Trainer, optim

pytestmark = pytest.mark.gpu
hardware = pytest.mark.hardware

OPTIMIZERS = {
    "AdamW": lambda params: torch.optim.AdamW(params, lr=0.01, fused=True),
    "AdamW without bias correction": lambda params: optim.AdamW(params, fused=True, do_bias_correction=False),
    "fused SGD": lambda params: torch.optim.SGD(params, lr=0.01, momentum=0.9, dampening=0.1, fused=True),
    "Adagrad": lambda params: torch.optim.Adagrad(params, initial_accumulator_value=0.1),
}


@pytest.mark.parametrize("skipped", [(), (1, 4)], ids=["all", "two skipped"])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_a_ready_made_optimizer_gives_the_bits_of_a_plain_loop(name, skipped):
    def fresh():
        torch.manual_seed(0)
        return nn.Sequential(net(dropout=0), nn.BatchNorm1d(1))

    model = fresh().cuda()
    optimizer = OPTIMIZERS[name](model.parameters())
    for iteration, batch in enumerate(ready_batches(), 1):
        if iteration not in skipped:
            step(model, [each.cuda() for each in batch]).backward()
            nn.utils.clip_grad_norm_(model.parameters(), 1.0)
            optimizer.step()
            optimizer.zero_grad()
    config = small(clip_grad_norm=1.0, run_validation=False)
    config.model, config.dataloader_train, config.step = fresh(), ready_batches(), spoilt_at(*skipped)
    config.optimizer, config.scheduler = OPTIMIZERS[name](config.model.parameters()), None
    train(config)
    saved, exactly = state_of("job"), {"rtol": 0, "atol": 0, "check_device": False}
    torch.testing.assert_close(saved["model"], dict(model.state_dict()), **exactly)
    states = {key: optimizer.state[each] for key, each in model.named_parameters()}
    torch.testing.assert_close(saved["optimizers"]["default"]["state"], states, **exactly)


class Encoding(UserDict):
    """Like a tokenizer's batch."""

    def to(self, device, *, non_blocking=False):
        return Encoding({key: each.to(device, non_blocking=non_blocking) for key, each in self.items()})


def encoded(config):
    config.dataloader_train.collate_fn = lambda samples: Encoding(dict(enumerate(default_collate(samples))))
    config.trainer.run_validation = False


def large_batches(config):
    config.dataloader_train = [(*batch, torch.zeros(1 << 20)) for batch in ready_batches()]


@pytest.mark.parametrize(
    ("trainer", "change"),
    [
        ({"ema": True, "clip_grad_norm": 1.0, "skip_grad_spikes": 5}, None),
        ({"precision": "bf16", "grad_accum_iter": 3}, lambda config: setattr(config, "step", weighted_step)),
        ({"precision": "fp16"}, lambda config: setattr(config, "step", weighted_step)),
        ({}, encoded),
        ({}, large_batches),
    ],
    ids=["safeguards", "weights", "fp16", "a batch that moves itself", "large batches"],
)
def test_an_ordinary_iteration_never_waits(trainer, change):
    config = small(callbacks={"check": NoSyncs()}, **trainer)
    change(config) if change else None
    try:
        assert train(config).status == "finished"
    finally:
        torch.cuda.set_sync_debug_mode("default")


@pytest.mark.parametrize("pin_memory", [False, True])
def test_batches_arrive_whole_while_the_host_is_ahead(pin_memory):
    sums = []

    def slow_step(model, batch):
        keep_busy()
        sums.append(batch.sum())
        return model(batch[:, :4]).mean()

    config = small(logging_iter=100, run_validation=False)
    rows = [torch.full((1 << 16,), float(index)) for index in range(48)]
    config.step, config.dataloader_train = slow_step, DataLoader(rows, batch_size=4, pin_memory=pin_memory)
    train(config)
    assert [each.item() for each in sums] == [(16 * index + 6) * 2**16 for index in range(12)]


@pytest.mark.parametrize("accumulation", [1, 2])
def test_an_iteration_without_weight_is_as_on_the_cpu(accumulation):
    def weightless_third(model, batch, ctx):
        return {"loss": step(model, batch), "weight": batch[0].new_full((), float(ctx.iteration != 2))}

    for device in ("cpu", "cuda"):
        config = small(device, device=device, logging_iter=1, grad_accum_iter=accumulation, max_iter=6)
        config.model, config.step = (
            L(nn.Sequential)(_args_=[L(nn.BatchNorm1d)(num_features=4), L(net)(dropout=0)]),
            weightless_third,
        )
        train(config)
    assert history("cuda")[3].keys() == {"iteration", "lr", "grad_norm"}
    torch.testing.assert_close(history("cuda"), history("cpu"), rtol=1e-3, atol=1e-4)
    torch.testing.assert_close(state_of("cuda")["model"], state_of("cpu")["model"], rtol=1e-3, atol=1e-4)


def test_the_warning_names_the_iteration_that_was_skipped():
    config = small()
    config.step = spoilt_at(3, 7)
    train(config)
    said = [line.partition("the update of ")[2][:33] for line in log_of("job").splitlines() if "is skipped" in line]
    assert said == ["iteration 3 is skipped (1 so far)", "iteration 7 is skipped (2 so far)"]


class Stream(IterableDataset):
    def __iter__(self):
        return (Points()[index] for index in range(20))


@pytest.mark.parametrize("workers", [0, 1])
@pytest.mark.parametrize("dataset", [Points, Stream])
def test_pin_memory(dataset, workers):
    pinned = []

    class Looking(Trainer):
        @classmethod
        def get_batch(cls, batch, device):
            pinned.append(batch[0].is_pinned())
            return super().get_batch(batch, device)

    config = small(type=Looking, max_iter=3, run_validation=False)
    config.dataloader_train = DataLoader(dataset(), batch_size=4, pin_memory=True, num_workers=workers)
    train(config)
    assert pinned == [True] * 3


def test_the_report_has_the_peak_of_the_gpu_that_trained():
    def greedy(model, batch):
        batch[0].new_empty(1 << 26, dtype=torch.uint8)
        return step(model, batch)

    config = small(device=f"cuda:{torch.cuda.device_count() - 1}")
    config.step = greedy
    train(config)
    assert report("job")["performance"]["peak_gpu_memory_bytes"] >= 1 << 26


@hardware
def test_flops_traces_snapshots_and_ranges():
    profiling = {"enable_profiling": True, "enable_memory_snapshot": True, "profile_freq": 15}
    nvtx = {"enabled": True, "cuda_synchronize": True}
    config = transformer(precision="bf16", profiling=profiling, nvtx=nvtx)
    config.telemetry.peak_flops = 1e15
    train(config)
    found, tokens, width = report("job"), 512, 128
    products = 6 * tokens * (2 * 12 * width**2 + 32 * width)
    assert found["performance"]["flops_per_sample"] == products + 2 * 12 * tokens**2 * width
    assert 0 < found["performance"]["mfu"] < 1
    assert sum(found["time_sec"].values()) == pytest.approx(found["wall_sec"])
    events = json.loads(gzip.decompress(Path("job/torch_trace/iteration_15/rank0_trace.json.gz").read_bytes()))
    assert any(each.get("cat") == "kernel" for each in events["traceEvents"])
    assert Path("job/memory_snapshot/iteration_15/rank0_memory_snapshot.pickle").stat().st_size
