"""Overrides for trying a job out, as the drill and `--fast-dev-run` do."""

from pathlib import Path

FEW_BATCHES = ("trainer.max_val_iter=2", "trainer.max_test_iter=2")


def apart_in(run_dir: Path | str, resume: str = "auto") -> list[str]:
    """The trial then touches nothing of the real run: not its directory, its bucket or its trackers."""
    dropped = ("job.s3_root", "checkpoint.keep_local", "checkpoint.jit", "telemetry.exporters")
    return [f"job.run_dir={run_dir}", f"job.resume={resume}", *(f"~{key}" for key in dropped)]
