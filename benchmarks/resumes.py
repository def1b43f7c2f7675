"""Resuming far into a run, and in a huge dataset.

It is timed within one process, from `Trainer(config)` to the end of the first iteration: the seconds of importing
torch would hide any difference.
"""

import contextlib
import logging
import os
import random
import shutil
import tempfile
import time
from pathlib import Path

import torch
from torch.utils.data import DataLoader, Dataset

import onward
import onward.optim
from onward import LazyCall as L

# The dataset's samples, and the iteration at which the run stands.
CASES = {"near": (1000, 10), "far": (1000, 1_000_000), "huge": (10**9, 10)}


class Numbers(Dataset):
    def __init__(self, length):
        self.length = length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return torch.tensor([index / self.length])


class StopAt(onward.Callback):
    def __init__(self, iteration):
        self.iteration, self.reached = iteration, None

    def on_iteration_end(self, ctx):
        if ctx.iteration == self.iteration:
            self.reached = time.perf_counter()
            ctx.request_stop()


def seconds_to(iteration, samples, folder):
    began, stop = time.perf_counter(), StopAt(iteration)
    config = onward.Config(
        model=L(torch.nn.Linear)(1, 1),
        step=lambda model, batch: model(batch).square().sum(),
        optimizer=L(torch.optim.SGD)(lr=1e-3),
        scheduler=L(onward.optim.WarmupCosineLR)(),
        dataloader_train=L(DataLoader)(Numbers(samples), batch_size=2, shuffle=True),
        job={"run_dir": str(folder)},
        trainer={"max_iter": 10**7, "device": "cpu", "callbacks": {"stop": stop}},
    )
    onward.Trainer(config).train()
    return stop.reached - began


def compare(rounds):
    """The far run really makes its million iterations first, so it has their journal too."""
    times = {case: [] for case in CASES}
    with tempfile.TemporaryDirectory() as folder, contextlib.ExitStack() as stack:
        logging.disable(logging.WARNING)
        stack.callback(logging.disable, logging.NOTSET)
        for case, (samples, iteration) in CASES.items():
            seconds_to(iteration, samples, Path(folder, case))
        for number in range(rounds):
            for case, (samples, iteration) in random.Random(number).sample(list(CASES.items()), len(CASES)):
                copy = shutil.copytree(Path(folder, case), Path(folder, "copy"))
                os.sync()  # Or the resume's own fsync would wait for the copy.
                times[case].append(seconds_to(iteration + 1, samples, copy))
                shutil.rmtree(copy)
    return times
