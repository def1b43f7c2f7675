"""A run's `checkpoints/`: committing a new one, finding the newest good one, and pruning."""

import itertools
import json
import logging
import shutil
import time
from pathlib import Path
from typing import Any

from onward.checkpoint.format import Snapshot
from onward.config.sections import CheckpointConfig
from onward.errors import OnwardError, RefusedError
from onward.runs.checkpoints import DAMAGED, DELETING, MANIFEST, PARTIAL, Checkpoint, list_checkpoints, ranked, seal
from onward.runs.directory import FORMAT
from onward.runs.files import sync_directory, write_durably

logger = logging.getLogger(__name__)


class Store:
    def __init__(self, folder: Path, config: CheckpointConfig) -> None:
        self._folder, self._config = folder, config
        self._checkpoints = list_checkpoints(folder)
        self._damaged: dict[Checkpoint, str] = {}

    @property
    def is_empty(self) -> bool:
        return not self._checkpoints

    def newest_good(self) -> Checkpoint | None:
        """None only if there is no checkpoint at all. Changes nothing."""
        for checkpoint in reversed(self._checkpoints):
            try:
                damage = checkpoint.damage()
            except OSError as error:
                raise RefusedError(f"cannot read {error.filename}: {error.strerror}; fix that") from None
            if damage is None:
                return checkpoint
            self._damaged[checkpoint] = damage
        for checkpoint, damage in self._damaged.items():
            raise RefusedError(
                f"no good checkpoint is left: {checkpoint.path} is damaged ({damage}); "
                "restore it from a copy, or start anew with another job.name"
            )
        return None

    def tidy(self) -> None:
        """Set aside what `newest_good` found damaged, and clear away what a crash left."""
        for checkpoint, damage in self._damaged.items():
            places = (checkpoint.path.with_suffix(DAMAGED + (str(n) if n else "")) for n in itertools.count())
            aside = checkpoint.path.rename(next(place for place in places if not place.exists()))
            self._checkpoints.remove(checkpoint)
            logger.warning(
                "checkpoint %s is DAMAGED (%s); it is now %s, and the run falls back to iteration %d",
                checkpoint.path,
                damage,
                aside.name,
                max(each.iteration for each in self._checkpoints if each not in self._damaged),
            )
        for path in self._folder.glob(f"iter_*{PARTIAL}"):
            logger.warning("the save of %s never finished; removing what it left", path.stem)
            shutil.rmtree(path, ignore_errors=True)
        for path in self._folder.glob(f"iter_*{DELETING}"):
            shutil.rmtree(path, ignore_errors=True)

    def would_rank(self, score: float) -> bool:
        """Whether a checkpoint with this score would be among the best that are kept."""
        config, best = self._config, self._best()
        if config.save_top_k == -1 or len(best) < config.save_top_k:
            return True
        if not best:
            return False
        worst = best[-1].metrics[config.monitor]
        return score < worst if config.mode == "min" else score > worst

    def _best(self) -> list[Checkpoint]:
        ranking = ranked(self._latest_revisions(), self._config.monitor, self._config.mode)
        return ranking if self._config.save_top_k == -1 else ranking[: self._config.save_top_k]

    def _latest_revisions(self) -> list[Checkpoint]:
        return list({each.iteration: each for each in self._checkpoints}.values())

    def commit(self, iteration: int, snapshot: Snapshot, metrics: dict[str, float], permanent: bool) -> Checkpoint:
        earlier = [each for each in self._checkpoints if each.iteration == iteration]
        checkpoint = Checkpoint.named(self._folder, iteration, earlier[-1].revision + 1 if earlier else 0)
        manifest: dict[str, Any] = {
            "format": FORMAT,
            "iteration": iteration,
            "saved_at": time.time(),
            "permanent": permanent or any(each.manifest.get("permanent") for each in earlier),
            "metrics": metrics,
            "monitor": self._config.monitor,
            "mode": self._config.mode,
        }
        scratch = checkpoint.path.with_suffix(PARTIAL)
        try:
            scratch.mkdir(parents=True)
            manifest["files"] = snapshot.write(scratch)
            write_durably(scratch / MANIFEST, json.dumps(seal(manifest), indent=1).encode())
            sync_directory(scratch)
            scratch.rename(checkpoint.path)
            sync_directory(self._folder)
            sync_directory(self._folder.parent)
        except OSError as error:
            shutil.rmtree(scratch, ignore_errors=True)
            raise OnwardError(
                f"cannot save {checkpoint.path}: {error.strerror or error}; "
                "earlier checkpoints are intact, so fix that and run the same command again"
            ) from None
        self._checkpoints.append(checkpoint)
        return checkpoint

    def prune(self) -> None:
        latest = self._latest_revisions()
        keep = {*latest[-self._config.keep_last :], *self._best()}
        # One whose manifest is damaged may have been permanent, and the rest of it may be of use.
        keep.update(each for each in latest if each.manifest.get("permanent", True))
        for checkpoint in [each for each in self._checkpoints if each not in keep]:
            self._checkpoints.remove(checkpoint)
            try:
                # Renamed first, so that a crash never leaves half a checkpoint under a good name.
                doomed = checkpoint.path.rename(checkpoint.path.with_suffix(DELETING))
                doomed.unlink() if doomed.is_symlink() else shutil.rmtree(doomed)
            except FileNotFoundError:
                pass
            except OSError as error:
                logger.warning("cannot remove the old checkpoint %s: %s", checkpoint.path, error.strerror)
