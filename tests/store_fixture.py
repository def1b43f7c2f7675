"""Store tiny runs of today's format beside `fixtures/format-N/job.py`. A released format's are never made again."""

import json
import os
import re
import shutil
import sys
import tempfile
from pathlib import Path

from helpers import launch

from onward.runs.directory import FORMAT
from onward.telemetry import journal

FIXTURE = Path(__file__).parent.absolute() / "fixtures" / f"format-{FORMAT}"


def scrubbed(records):
    return re.sub(rb'"host":"[^"]*"', b'"host":"localhost"', re.sub(rb'File \\"[^"]*/', rb'File \\"', records))


def forget_this_machine(attempt):
    record = json.loads((attempt / "attempt.json").read_text())
    record.update(host="localhost", directory=".", command=["onward", *record["command"][1:]])
    (attempt / "attempt.json").write_text(json.dumps(record, indent=1) + "\n")
    for path in attempt.glob("*.journal"):
        with path.open("rb") as file:
            frames = list(journal._frames(file, path.stat().st_size))
        path.write_bytes(
            b"".join(journal._frame(kind, scrubbed(data) if kind == journal.RECORDS else data) for kind, data in frames)
        )
    for path in attempt.glob("*.log"):
        path.write_text("".join(line for line in path.read_text().splitlines(True) if not line.startswith(" ")))


def run(name, misfortune, code, *more):
    result = launch("run", "job.py", f"job.run_dir={name}", *more, MISFORTUNE=misfortune)
    assert result.code == code, result.err


def store(name):
    for attempt in Path(name, "attempts").iterdir():
        forget_this_machine(attempt)
    Path(name, "onward.lock").write_text("")  # A kill leaves the host's name there.
    for path in filter(Path.is_file, Path(name).rglob("*")):
        for word in (Path.cwd(), sys.prefix, FIXTURE.parents[2]):
            assert str(word).encode() not in path.read_bytes(), f"{path} names {word}"
    shutil.copytree(name, FIXTURE / name)


if __name__ == "__main__":
    if (FIXTURE / "indexed").exists():
        sys.exit(f"{FIXTURE} has its runs already")
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(OMP_NUM_THREADS="1")
        shutil.copy(FIXTURE / "job.py", folder)
        run("indexed", "raise@5", 1)
        run("indexed", "SIGKILL@7", -9)
        run("indexed", "SIGTERM@9", 75, "trainer.distributed_parallelism=fsdp", "--nproc", 2)
        run("streamed", "SIGTERM@5", 75, "vars.streamed=true", "checkpoint.save_top_k=0")
        store("indexed")
        store("streamed")
