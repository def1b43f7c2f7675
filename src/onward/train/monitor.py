"""The score that `checkpoint.monitor` names, as early stopping sees it."""

import logging
import re

from onward.config.scalars import nearest
from onward.errors import ConfigError
from onward.train.job import Job

logger = logging.getLogger(__name__)

_GAINS = re.compile(r"(^|[^a-z])(acc|accuracy|auc|auroc|bleu|dice|f1|m?iou|map|precision|psnr|recall|reward|ssim)\d*$")


class Monitor:
    def __init__(self, job: Job) -> None:
        self._job, self._config = job, job.ctx.config
        self._name, self._stops = self._config.checkpoint.monitor, self._config.trainer.early_stopping._on
        self._warns = self._name != "val_loss"
        if self._warns and not job.evaluation_feeds["val"]:
            logger.warning(
                "checkpoint.monitor=%s is looked at after validations, and there are none; give a dataloader_val",
                self._name,
            )
        if self._config.checkpoint.mode == "min" and _GAINS.search(self._name.lower()):
            logger.warning(
                "the lowest %s counts as the best; if that is the wrong way round, set checkpoint.mode=max", self._name
            )

    def note_validation(self) -> ConfigError | None:
        """Returns what is wrong if early stopping has nothing to go by."""
        job = self._job
        values = job.logbook.measured(finite=False)
        values = job.layout.world.tell(values) if self._stops else values  # A callback may log on rank 0 alone.
        if self._name in values:
            if self._stops and job.ctx.iteration > 0:
                job.plateau.note(values[self._name], self._config)
            return None
        hint = nearest(self._name, values)
        if job.ctx.iteration == 0 and not self._name.startswith("val_"):  # Training may yet log it.
            return None
        cause = f"checkpoint.monitor={self._name} is not among the run's values"
        remedy = f"log it, or choose {hint or 'one of ' + ', '.join(values)}"
        if self._stops:
            return ConfigError(f"{cause}, so trainer.early_stopping has nothing to go by; {remedy}")
        if self._warns:
            self._warns = False
            logger.warning("%s, so no checkpoint is kept as the best; %s", cause, remedy)
        return None
