"""An iteration of the gpt recipe on 2 ranks, beside hand-written DDP and FSDP2 loops that do the same work.

Short rounds of each take turns in the same two processes. A round's time is the mean from the end of its
warm-up to its end, so it has all that the loop does, logging too.
"""

import logging
import os
import statistics
import subprocess
import sys
import tempfile
import time

import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler

import onward
from onward.optim import WarmupCosineLR
from onward.parallel.world import join
from onward.recipes import gpt
from onward.recipes.gpt.model import GPT, decay_matrices_only, step
from onward.recipes.gpt.text import TrainingWindows, alphabet_of

ROUNDS, WARM_UP, TIMED = 21, 4, 20


def by_hand(kind):
    model = GPT(alphabet_of(""), context=64, layers=4, heads=4, width=128, dropout=0.0)
    if kind == "fsdp":
        for part in (*model.blocks, model):
            fully_shard(part)
    optimizer = torch.optim.AdamW(decay_matrices_only(model), lr=1e-3, betas=(0.9, 0.99), weight_decay=0.1, fused=True)
    schedule = WarmupCosineLR(optimizer, 2000, warmup_iter=100, warmup_factor=0.01, alpha=0.1)
    model = DistributedDataParallel(model) if kind == "ddp" else model
    windows = TrainingWindows("", 64)
    for iteration, batch in enumerate(DataLoader(windows, 12, sampler=DistributedSampler(windows)), 1):
        loss = step(model, batch)["loss"]
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()
        if iteration % 10 == 0:
            dist.all_reduce(loss.detach())
        if iteration == WARM_UP:
            began = time.perf_counter()
        if iteration == WARM_UP + TIMED:
            break
    return (time.perf_counter() - began) / TIMED


def by_onward(kind, folder):
    """Timed from its step, since a callback on each iteration would make it do more."""
    starts = []

    def timed_step(model, batch):
        starts.append(time.perf_counter())
        return step(model, batch)

    config = gpt.make_config()
    config.step, config.job.run_dir, config.job.resume, config.checkpoint.early_sanity_check = (
        timed_step,
        folder,
        "never",
        -1,
    )
    config.trainer.max_iter, config.trainer.run_validation, config.trainer.callbacks = WARM_UP + TIMED + 1, False, {}
    config.trainer.distributed_parallelism, config.trainer.device = kind, "cpu"
    onward.Trainer(config).train()
    return (starts[-1] - starts[WARM_UP]) / TIMED


def compare(folder):
    logging.disable(logging.INFO)
    world = join()
    for kind in ("ddp", "fsdp"):
        rounds = [(by_onward(kind, folder), by_hand(kind)) for _ in range(ROUNDS)]
        ours, theirs = (statistics.median(each) * 1e3 for each in zip(*rounds, strict=True))
        ratios = sorted(a / b for a, b in rounds)
        if world.rank == 0:
            print(
                f"{kind}: {ours:.1f} ms, by hand {theirs:.1f} ms; ratio {statistics.median(ratios):.3f}, "
                f"{ratios[0]:.2f} to {ratios[-1]:.2f} (target: at most 1.05)"
            )


if __name__ == "__main__":
    if sys.argv[1:]:
        compare(sys.argv[1])
    else:
        with tempfile.TemporaryDirectory() as folder:
            common = {**os.environ, "WORLD_SIZE": "2", "ONWARD_STORE_FILE": f"{folder}/store", "OMP_NUM_THREADS": "1"}
            common |= {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
            ranks = [
                subprocess.Popen([sys.executable, __file__, f"{folder}/run"], env={**common, "RANK": rank})
                for rank in "01"
            ]
            sys.exit(max([each.wait() for each in ranks]))
