"""`--script`, and a script's own ranks."""

import os
import shlex
import signal
from pathlib import Path

import pytest
import torch
from helpers import (
    assert_nothing_is_left,
    assert_refused,
    command,
    finish,
    launch,
    report,
    saved_iterations,
    start,
    wait_until,
)
from safetensors.torch import load_file

SCRIPT = """
import os, signal, sys, torch, onward

torch.manual_seed(0)
model, noise, best = torch.nn.Linear(2, 1), 1.0, 1e9
optimizer = torch.optim.Adam(model.parameters())
with onward.Run("run", save_iter=4) as run:
    state = run.keep(model=model, optimizer=optimizer)
    for step in run.iterations(range(20)):
        noise *= 0.9 if "--forgetful" in sys.argv else 1
        loss = model(noise * torch.randn(8, 2)).square().mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        best = min(best, loss.item())
        if step == 9 and "--fatal" in sys.argv and not os.path.exists("died"):
            open("died", "w").close()
            os.kill(os.getpid(), signal.SIGKILL)
print(sys.argv[1:], model.bias.item())
"""

WORKERS = """
import pathlib, torch, onward
from helpers import wait_until

loader = torch.utils.data.DataLoader(range(20), num_workers=1)
lasting = torch.utils.data.DataLoader(range(20), num_workers=1, persistent_workers=True)
with onward.Run("run") as run:
    list(lasting)
    for item in run.iterations(loader):
        if item == 2:
            pathlib.Path("waiting").touch()
            wait_until(pathlib.Path("signalled").exists)
            assert len(list(lasting)) == 20
"""

# Each case runs plainly, and then with a stop after every third iteration. All is built anew each time.
RANKS = """
import contextlib, copy, types, torch, onward
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.nn.parallel import DistributedDataParallel as DDP

dist.init_process_group("gloo")
rank = dist.get_rank()

def script(run, kind):
    torch.manual_seed(rank if kind == "apart" else 0)
    model = nn.Sequential(nn.Linear(4, 33), nn.BatchNorm1d(33), nn.Dropout(), nn.Linear(33, 35), nn.Linear(35, 4))
    if kind == "fsdp":
        fully_shard(model)
    elif kind != "apart":
        model = DDP(model, static_graph=kind == "static")
    if kind == "zero":
        optimizer = ZeroRedundancyOptimizer(model.parameters(), torch.optim.Adam, lr=0.01)
    else:
        optimizer = torch.optim.Adam(model.parameters(), 0.01)
    torch.manual_seed(rank)
    run.keep(model=model, optimizer=optimizer)
    for step in run.iterations(range(8)):
        waits = kind == "ddp" and step % 2 == 0
        with model.no_sync() if waits else contextlib.nullcontext():
            model(torch.randn(8, 4)).square().mean().backward()
        if not waits:
            optimizer.step()
            optimizer.zero_grad()
        if step % 3 == 0 and rank == 1:
            run.request_stop()
    return {key: each.full_tensor() if kind == "fsdp" and "_" not in key else each
            for key, each in model.state_dict().items()}

for kind in ("ddp", "static", "fsdp", "zero", "apart"):
    expected, found = script(types.SimpleNamespace(keep=dict, iterations=iter, request_stop=int), kind), None
    while found is None:
        with contextlib.suppress(SystemExit), onward.Run(kind) as run:
            found = script(run, kind)
    torch.testing.assert_close(found, expected, rtol=0, atol=0, msg=lambda text: f"{kind}: {text}")
    if rank == 0:
        torch.save(expected, f"{kind}.pt")
with onward.Run("large") as run:  # Only rank 0 writes much, and only it scores.
    model = nn.Linear(1000, 1000)
    nn.init.zeros_(model.weight)
    run.keep(model=model)
    for epoch in range(2):
        for _ in run.iterations(range(3)):
            pass
        if rank == 0:
            run.log(val_loss=-epoch)
config = onward.Config(model=model, step=lambda model, x: model(x).sum(), dataloader_train=[torch.ones(1, 1000)] * 3)
config.optimizer, config.trainer.max_iter, config.job.run_dir = onward.LazyCall(torch.optim.SGD)(), 3, "trainer"
assert onward.Trainer(config).train().status == "finished"
try:
    with onward.Run("uneven") as run:
        for _ in run.iterations(range(rank + 1)):
            pass
except onward.ConfigError as error:
    print(error)
dist.destroy_process_group()
"""


@pytest.mark.slow
@pytest.mark.slow
def test_a_script_gets_its_own_arguments_and_is_restarted():
    Path("train.py").write_text(SCRIPT)
    words = ["--fatal", "--nproc", "-h", "a=b"]
    killed = launch("run", "--max-restarts", 1, "--script", "train.py", *words)
    assert killed.code == 0, killed.err
    assert [each["end_reason"] for each in report("run")["attempts"]] == ["crashed", "finished"]
    Path("run").rename("killed")
    assert killed.out.startswith(str(words))
    assert command("run", "--script=train.py", *words).out == killed.out


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
@pytest.mark.slow
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGTERM])
def test_a_signal_to_the_whole_group_spares_the_workers_until_the_run_is_saved(number):
    Path("train.py").write_text(WORKERS)
    process = start("run", "--script", "train.py")
    wait_until(Path("waiting").exists)
    os.killpg(process.pid, number)
    Path("signalled").touch()
    assert (result := finish(process)).code == 75, result.err
    assert saved_iterations("run") == [3]
    assert_nothing_is_left([process.pid])


@pytest.mark.slow
def test_the_drill_names_the_variables_that_a_script_does_not_keep():
    Path("train.py").write_text(SCRIPT)
    result = command("drill", "--script", "train.py", "--forgetful")
    assert result.code == 1, result
    assert "Not restored: noise; best." in result.out
    assert not Path("run").exists()


BY_EPOCH = """
import sys, torch, onward
from torch.optim.lr_scheduler import ChainedScheduler, StepLR
torch.manual_seed(0)
model = torch.nn.Linear(1, 1)
optimizer = torch.optim.SGD(model.parameters(), 0.1)
inner, second = StepLR(optimizer, 1), StepLR(optimizer, 2)
chained = ChainedScheduler([inner])
with onward.Run("run") as run:
    run.keep(model=model, optimizer=optimizer, chained=chained, **({"second": second} if sys.argv[1:] else {}))
    for epoch in run.epochs(3):
        for x in run.iterations([torch.ones(1)] * 20):
            optimizer.zero_grad()
            model(x).backward()
            optimizer.step()
        chained.step()
        second.step()
"""


@pytest.mark.slow
def test_the_drill_finds_a_scheduler_that_steps_only_after_it_has_ended():
    Path("train.py").write_text(BY_EPOCH)
    forgot, kept = (command("drill", "--script", "train.py", *words) for words in ([], ["all"]))
    assert (forgot.code, "does not keep a scheduler: second." in forgot.out) == (1, True), forgot
    assert (kept.code, "reached no epoch's end" in kept.out) == (0, True), kept


@pytest.mark.slow
@pytest.mark.usefixtures("forked")
@pytest.mark.slow
def test_a_scripts_own_ranks_keep_their_bits_under_ddp_fsdp_and_zero():
    Path("train.py").write_text(RANKS)
    result = launch("run", "--nproc", 3, "--script", "train.py")
    assert result.code == 0, result.err
    assert "the ranks have different numbers of items (1 and 2 and 3)" in result.out
    for kind, prefix in (("ddp", "module."), ("fsdp", "")):
        assert len(report(kind)["attempts"]) == 4
        assert command("export", kind, "out.safetensors").code == 0
        exported = {prefix + key: each for key, each in load_file("out.safetensors").items()}
        torch.testing.assert_close(exported, dict(torch.load(f"{kind}.pt")), rtol=0, atol=0)
    sizes = [path.stat().st_size for path in sorted(Path("ddp").glob("checkpoints/*8/tensors-*"))]
    assert sizes[1] - sizes[2] == 0 < 18_000 < sizes[0] - sizes[1]  # Weights and moments are stored once.
    Path("train.py").write_text(SCRIPT.replace('"run"', '"ddp"'))
    assert_refused(command("run", "--script", "train.py"), "saved by 3 ranks and now has 1")


def test_submit_passes_a_scripts_arguments_on_as_text():
    Path("train.py").write_text(SCRIPT)
    words = ["--time=5", "-h", "$(touch x) y"]
    result = command("submit", "--time=1:00:00", "--dry-run", "--script", "train.py", *words)
    assert "#SBATCH --time=1:00:00\n" in result.out
    assert "#SBATCH --job-name=train\n" in result.out
    line = result.out[result.out.index("--script") : result.out.index(" &\n")]
    assert shlex.split(line.replace("\\\n", "")) == ["--script", "train.py", *words]


def test_mistakes_are_refused():
    Path("train.py").write_text(SCRIPT)
    for name in ("run", "drill", "submit"):
        assert_refused(command(name, "--script", "absent.py"), "there is no script absent.py")
    Path("train.py").write_text(f"{SCRIPT}\n# A dry run is quick.\n")
    assert_refused(command("submit", "--script", "train.py", "--dry-run"), "put --dry-run before --script")
    assert_refused(command("run", "--dry-run", "--script", "train.py"), "need a config")
