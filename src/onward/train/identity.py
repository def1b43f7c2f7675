"""Whether a job is the one that its run was made by. Another job would take the run's weights for its own."""

import contextlib
import re
import sys
from collections.abc import Generator
from typing import Any

from torch.utils.data import Subset

from onward.config.describe import UNSAVED, describe
from onward.data.feed import Batches
from onward.data.fingerprints import fingerprint
from onward.errors import RefusedError
from onward.runs.attempts import Attempt
from onward.runs.remote import HEARTBEAT
from onward.train.carrying import overridden
from onward.train.code_prints import changed_code
from onward.train.job import Job
from onward.train.launch import Launch
from onward.train.users_code import running_script, words_in

OF_FETCHING = r"num_workers|pin_memory|prefetch_factor|persistent_workers|timeout|multiprocessing_context"

_DECISIVE = re.compile(
    rf"(model|optimizer|scheduler|frozen_models|dataloader_train(?!\.({OF_FETCHING})$))(\..*)?|step\..*"
    r"|trainer\.(seed|precision|clip_grad_norm.*|skip_grad_spikes|scheduler_interval|ema\..*)"
)
_ANOTHER_NAME = "start a new run with another job.name"
_IF_THE_SAME = "or, if it is the same job, set job.resume=must"


class Identity:
    """Make it before the job is restored, and check afterwards. Both are collectives."""

    def __init__(
        self, job: Job, state: dict[str, Any], previous: Attempt | None, changes: dict[str, str], launch: Launch
    ) -> None:
        """`changes` are those of the config since the previous attempt."""
        self._job, self._changes, self._launch, self._world = job, changes, launch, job.layout.world
        self._record = record = previous.record if previous else {}
        self._insists = job.ctx.config.job.resume == "must"
        self._owner = self._world.tell(self._other_owner())
        self._is_resplit = not self._insists and has_other_split(job, state["progress"])
        was_finished = record.get("end_reason") == "finished"
        regrouped = any(key.endswith("num_workers") for key in changes)  # That decides a stream's order.
        may_be_steered = any(map(job.hooks.listens_to, ("on_attempt_start", "on_iteration_start")))
        looks = self._owner is not None or (was_finished and not may_be_steered)
        self.has_other_data = looks and not regrouped and _begins_otherwise(job, state["progress"])

    def _other_owner(self) -> str | None:
        """What the run was made from, if that is not what this launch is."""
        source = self._record.get("source")
        if "job.run_dir" in self._changes and HEARTBEAT in self._record:
            return f"the mirror {self._record.get('mirror')} belongs to another job.run_dir"
        if source and self._launch.source and source != self._launch.source:
            return f"{self._job.ctx.run_dir} is the run of {source}"
        return None

    def check(self, has_new_data: bool) -> None:
        """With `has_new_data` the user has asked for the data to start anew."""
        if refusal := self._world.tell(self._refusal(has_new_data)):
            raise RefusedError(refusal)

    def _refusal(self, has_new_data: bool) -> str | None:
        job, run_dir = self._job, self._job.ctx.run_dir
        if self._is_resplit and not has_new_data:
            return other_split(run_dir)
        read = words_in([job.step.functions.source])
        decisive = [
            key for key in self._changes if _DECISIVE.fullmatch(key) or key in {f"vars.{each}" for each in read}
        ]
        setting = next((f"{key} ({self._changes[key]})" for key in decisive), None)
        data = "the training data" if self.has_other_data and not has_new_data else None
        code = next((f"the {part}" for part in changed_code(self._record.get("code"), job.code)), None)
        seeds = {self._record.get("script_seed"), self._launch.script_seed}
        seed = "the script's seed" if len(seeds) > 1 and None not in seeds else None
        if job.finished and setting:
            return (
                f"{run_dir} has reached its length, so the change of {setting} would train nothing; "
                f"{_ANOTHER_NAME}, or raise trainer.max_iter"
            )
        if self._insists:
            return None
        if job.finished and (other := seed or data or code):
            return f"{run_dir} is finished, and {other} has changed since; {_ANOTHER_NAME}, {_IF_THE_SAME}"
        is_named = (
            not overridden(sys.argv).isdisjoint({"job.name", "job.run_dir"}) and "job.run_dir" not in self._changes
        )
        if self._owner and (other := data or (None if is_named else setting or code)):
            return f"{self._owner}, and {other} differs here; {_ANOTHER_NAME} or job.run_dir, {_IF_THE_SAME}"
        return None


def other_split(run_dir: object) -> str:
    return (
        f"the training and the validation data have both changed since {run_dir} saw them, "
        "as after a split without a seed, so validation may score samples that were trained on; "
        f"seed the split and {_ANOTHER_NAME}, {_IF_THE_SAME}"
    )


def has_other_split(job: Job, progress: dict[str, Any]) -> bool:
    """Lazy calls and config files are seeded by Onward, so only ready-made data is in doubt. A collective."""
    ready_made = UNSAVED in repr(describe(job.ctx.config.dataloader_train, "dataloader_train"))
    if not job.layout.world.tell(ready_made and (running_script() is not None or isinstance(job.feed.dataset, Subset))):
        return False
    for kind, known in progress.get("scored_data", {}).get("known", {}).items():
        for name, (*_, first_batch) in known.items():
            if first_batch is not None and (feed := job.evaluation_feeds[kind].get(name)) is not None:
                found = next(_prints(feed.validation_batches(1)), None)
                return job.layout.world.tell(found not in (None, first_batch)) and _begins_otherwise(job, progress)
    return False


def _begins_otherwise(job: Job, progress: dict[str, Any]) -> bool:
    """Whether the run's first batches are others now. Data that is other each time tells nothing."""
    feed, first = job.feed, progress.get("first_batches") or {}
    if first.get("batch_size") != feed.batch_size or not first.get("prints"):
        return False
    count = 1 if job.hooks.watch_iterations else len(first["prints"])  # A callback may steer the later ones.

    def read() -> dict[str, str]:
        with contextlib.closing(_prints(feed.beginning())) as prints:
            found = {
                str(index * job.layout.shape.data): each for index, each in zip(range(count), prints, strict=False)
            }
        return job.layout.world.tell(found)

    found = read()
    return any(first["prints"].get(number, each) != each for number, each in found.items()) and found == read()


def _prints(batches: Batches) -> Generator[str, None, None]:
    """Data that cannot be read now is for training to report, if there is any."""
    with contextlib.closing(batches), contextlib.suppress(Exception):
        for batch in batches:
            yield fingerprint(batch.data)
