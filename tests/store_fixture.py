"""Store a tiny run of today's format in `fixtures/`. A released format's fixture is never made again."""

import json
import os
import re
import shutil
import tempfile
from pathlib import Path

from helpers import launch, write_job

from onward.runs.directory import FORMAT
from onward.telemetry import journal

TESTS = Path(__file__).parent.absolute()


def scrubbed(records):
    return re.sub(rb'"host":"[^"]*"', b'"host":"localhost"', re.sub(rb'File \\"[^"]*/', rb'File \\"', records))


def forget_this_machine(attempt):
    record = json.loads((attempt / "attempt.json").read_text())
    record.update(host="localhost", directory=".", command=["onward", *record["command"][1:]])
    (attempt / "attempt.json").write_text(json.dumps(record, indent=1) + "\n")
    path = attempt / "rank0.journal"
    with path.open("rb") as file:
        frames = list(journal._frames(file, path.stat().st_size))
    path.write_bytes(
        b"".join(journal._frame(kind, scrubbed(data) if kind == journal.RECORDS else data) for kind, data in frames)
    )
    lines = (attempt / "rank0.log").read_text().splitlines(keepends=True)
    (attempt / "rank0.log").write_text("".join(line for line in lines if not line.startswith(" ")))


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as folder:
        os.chdir(folder)
        os.environ.update(PYTHONPATH=str(TESTS), OMP_NUM_THREADS="1")
        config = write_job(then="config.checkpoint.save_iter = 4")
        assert launch("run", config, MISFORTUNE="raise@5").code == 1
        assert launch("run", config, MISFORTUNE="SIGTERM@7").code == 75
        for attempt in Path("job/attempts").iterdir():
            forget_this_machine(attempt)
        shutil.copytree("job", TESTS / "fixtures" / f"format-{FORMAT}")
