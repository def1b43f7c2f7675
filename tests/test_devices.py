"""The settings and errors that matter on a GPU, as far as a CPU can show them."""

from pathlib import Path

import jobs
import pytest
import torch
from helpers import command, launch, report, train, write_job
from jobs import job


def tf32_flags():
    return torch.backends.cuda.matmul.allow_tf32, torch.backends.cudnn.allow_tf32


@pytest.mark.parametrize("tf32", [True, False, None])
def test_tf32_holds_while_the_run_trains_and_no_longer(tf32):
    before, seen = tf32_flags(), set()
    config = job(tf32=tf32, max_iter=2)
    config.step = lambda model, batch: seen.add(tf32_flags()) or jobs.step(model, batch)
    train(config)
    assert seen == {before if tf32 is None else (tf32, tf32)}
    assert tf32_flags() == before


def test_an_operation_without_a_deterministic_kernel_is_named():
    write_job(then="config.step = lambda m, b: step(m, b) + torch.zeros(3).put_(torch.tensor([0]), torch.ones(1))[1]")
    result = command("run", "job.py", "trainer.deterministic=true")
    assert result.code == 1
    assert result.err.splitlines()[-1] == (
        "onward: torch has no deterministic kernel for put_ on cpu; "
        "use another operation, or set trainer.deterministic=false"
    )
    assert "job.py" in Path("job/attempts/0001/rank0.log").read_text()  # The traceback says where.
    assert command("run", "job.py").code == 0


def test_running_out_of_memory_says_what_to_change_and_is_not_retried():
    write_job("precision='bf16'", then="config.step = lambda model, batch: torch.empty(2**50)")
    result = launch("run", "job.py", "--max-restarts", 3)
    assert result.code == 1
    advice = next(line for line in result.err.splitlines() if line.startswith("onward: out of memory, after a peak of"))
    assert "batch_size" in advice
    assert "activation_checkpointing" in advice
    assert "bf16" not in advice
    assert len(report("job")["attempts"]) == 1


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_a_program_can_catch_running_out_of_memory(device):
    config = job(device=device)
    config.step = lambda model, batch: torch.empty(2**40 if device == "cuda" else 2**50, device=device)
    with pytest.raises(torch.OutOfMemoryError if device == "cuda" else RuntimeError, match="memory") as caught:
        train(config)
    assert ("of the GPU's" in caught.value.__notes__[0]) == (device == "cuda")
