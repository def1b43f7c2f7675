"""Which checkpoints a run keeps. All that it takes is in their manifests, so it survives restarts."""

from collections.abc import Iterable

from onward.config.sections import CheckpointConfig
from onward.runs.checkpoints import Checkpoint, ranked


def _latest_revisions(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    return list({each.iteration: each for each in sorted(checkpoints)}.values())


def _best(checkpoints: Iterable[Checkpoint], config: CheckpointConfig) -> list[Checkpoint]:
    ranking = ranked(_latest_revisions(checkpoints), config.monitor, config.mode)
    return ranking if config.save_top_k == -1 else ranking[: config.save_top_k]


def kept(checkpoints: Iterable[Checkpoint], config: CheckpointConfig) -> set[Checkpoint]:
    latest = _latest_revisions(checkpoints)
    # One whose manifest is damaged may have been permanent, and the rest of it may be of use.
    permanent = (each for each in latest if each.manifest.get("permanent", True))
    return {*[each for each in latest if each.manifest][-config.keep_last :], *_best(latest, config), *permanent}


def would_rank(score: float, checkpoints: Iterable[Checkpoint], config: CheckpointConfig) -> bool:
    """Whether a checkpoint with this score would be among the best that are kept."""
    best = _best(checkpoints, config)
    if config.save_top_k == -1 or len(best) < config.save_top_k:
        return True
    if not best:
        return False
    worst = best[-1].metrics[config.monitor]
    return score < worst if config.mode == "min" else score > worst
