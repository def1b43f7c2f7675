"""Which checkpoints a run keeps. All that it takes is in their manifests, so it survives restarts."""

from collections.abc import Iterable

from onward.config.sections import CheckpointConfig
from onward.runs.checkpoints import Checkpoint, ranked


def _latest_revisions(checkpoints: Iterable[Checkpoint]) -> list[Checkpoint]:
    return list({each.iteration: each for each in sorted(checkpoints)}.values())


def _best(checkpoints: Iterable[Checkpoint], monitor: str, mode: str, count: int) -> list[Checkpoint]:
    ranking = ranked(_latest_revisions(checkpoints), monitor, mode)
    return ranking if count == -1 else ranking[:count]


def kept(checkpoints: Iterable[Checkpoint], config: CheckpointConfig) -> set[Checkpoint]:
    latest = _latest_revisions(checkpoints)
    # One whose manifest is damaged may have been permanent, and the rest of it may be of use.
    permanent = (each for each in latest if each.manifest.get("permanent", True))
    best = _best(latest, config.monitor, config.mode, config.save_top_k)
    if not best:  # The monitor is new, or misspelt. Until it has a score, the best by earlier ones stay.
        earlier = {(each.manifest["monitor"], each.manifest["mode"]) for each in latest if each.manifest}
        best = [each for monitor, mode in earlier for each in _best(latest, monitor, mode, config.save_top_k)]
    whole = [each for each in latest if each.manifest]
    # Saves amid skipped iterations may hold the weights that cause those, so they push out no others.
    healthy = [each for each in whole if not each.manifest.get("skipping")]
    return {*whole[-1:], *healthy[-config.keep_last :], *best, *permanent}


def would_rank(score: float, checkpoints: Iterable[Checkpoint], config: CheckpointConfig) -> bool:
    """Whether a checkpoint with this score would be among the best that are kept."""
    best = _best(checkpoints, config.monitor, config.mode, config.save_top_k)
    if config.save_top_k == -1 or len(best) < config.save_top_k:
        return True
    if not best:
        return False
    worst = best[-1].metrics[config.monitor]
    return score < worst if config.mode == "min" else score > worst
