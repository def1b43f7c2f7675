"""What has been released stays: the public surface, the exit codes, and runs of every format."""

import json
import shutil
from pathlib import Path

import pytest
import torch
from helpers import command, contents, history, report, state_of, write_job
from release import PARTS, printed, released
from safetensors.torch import load_file

FORMAT_1 = Path(__file__).parent / "fixtures" / "format-1"


@pytest.mark.parametrize(
    "part", [pytest.param(each, marks=[pytest.mark.examples] if each == "frameworks" else []) for each in PARTS]
)
def test_the_public_surface_is_as_released(part):
    now, then = set(PARTS[part]()), set(released()[part])
    assert not then - now, "These were released, and must stay:\n" + "\n".join(sorted(then - now))
    remedy = "Make these private, or promise them for good with `python tests/release.py`:\n"
    assert not now - then, remedy + "\n".join(sorted(now - then))


@pytest.mark.parametrize(
    ("then", "code"),
    [
        ("", 0),
        ("config.trainer.callbacks['stop'] = StopAt(1)", 75),
        ("config.trainer.max_iter = 0", 2),
        ("config.step = lambda model, batch: 1 / 0", 1),
        ("def interrupt(model, batch): raise KeyboardInterrupt\nconfig.step = interrupt", 130),
    ],
)
def test_the_exit_codes(then, code):
    assert command("run", write_job("max_iter=2", then)).code == code


@pytest.fixture
def stored():
    """The runs that `store_fixture.py` made, copied here. Gives a function that runs their job."""
    shutil.copytree(FORMAT_1, ".", dirs_exist_ok=True)
    return lambda name, *overrides: printed("run", "job.py", f"job.run_dir={name}", *overrides)


def assert_close(found, expected):
    """Another processor, and two ranks, round differently."""
    torch.testing.assert_close(found, expected, rtol=1e-4, atol=1e-5)


def exported(run, *options):
    printed("export", run, "weights.safetensors", *options)
    return {key: each.clone() for key, each in load_file("weights.safetensors").items()}


def test_every_command_reads_a_run_of_format_1(stored):
    stored("unbroken", "checkpoint.keep_every=1")
    before, found = contents("indexed"), report("indexed")
    attempts = [(each["start_iteration"], each["end_iteration"], each["end_reason"]) for each in found["attempts"]]
    assert attempts == [(0, 4, "error"), (4, 6, "crashed"), (6, 9, "signal")]
    assert (found["status"], found["iteration"], len(found["ranks"])) == ("stopped", 9, 2)
    assert sum(found["time_sec"].values()) == pytest.approx(found["wall_sec"])
    assert all(seconds > 0 for seconds in found["time_sec"].values())
    assert "stopped at iteration 9 of 14" in printed("report", "indexed")
    printed("report", "indexed", "--html", "page.html")
    assert all(each in Path("page.html").read_text() for each in ("<pre>a text</pre>", 'alt="image, iteration 4"'))

    assert_close(history("indexed"), history("unbroken")[:10])
    assert len(printed("metrics", "indexed", "--csv").splitlines()) == 11
    printed("trace", "indexed", "trace.json")
    events = json.loads(Path("trace.json").read_text())["traceEvents"]
    assert {each["args"]["iteration"] for each in events if each.get("args", {}).get("kept")} == set(range(1, 10))
    listed = [(each["run_dir"], each["iteration"]) for each in json.loads(printed("ls", ".", "--json"))]
    assert listed == [("indexed", 9), ("streamed", 5), ("unbroken", 14)]

    saved = json.loads(printed("checkpoints", "indexed", "--verify", "--json"))
    kinds = [(each["iteration"], each["permanent"], each["best"]) for each in saved]
    assert kinds == [(6, True, False), (8, False, True), (9, False, False)]
    for iteration, choice in ((6, ["--iteration", 6]), (8, ["--best"]), (9, [])):
        for kind in ([], ["--ema"], ["--trainable"]):
            assert_close(exported("indexed", *choice, *kind), exported("unbroken", "--iteration", iteration, *kind))
    assert json.loads(stored("indexed", "--eval-only"))["iteration"] == 9
    assert contents("indexed") == before


@pytest.mark.parametrize(("run", "newest"), [("indexed", 9), ("indexed", 6), ("streamed", 5)])
def test_a_run_of_format_1_goes_on_to_the_end_of_an_unbroken_one(stored, run, newest):
    """Iteration 9 was saved by two ranks with FSDP, and the others by one process."""
    for path in Path(run, "checkpoints").iterdir():
        if int(path.name.removeprefix("iter_")) > newest:
            shutil.rmtree(path)
    for name in (run, "unbroken"):
        stored(name, f"vars.streamed={run == 'streamed'}")
    assert report(run)["attempts"][-1]["start_iteration"] == newest
    resumed, unbroken = state_of(run), state_of("unbroken")
    assert_close([resumed["model"], resumed["ema"]], [unbroken["model"], unbroken["ema"]])
    assert_close(history(run), history("unbroken"))
