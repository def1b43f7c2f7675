"""Refusing a new length under which the learning rate would leap."""

from typing import Any

from onward.errors import RefusedError
from onward.optim.schedules import ENDLESS, WarmupSchedule, WarmupStableDecayLR
from onward.optim.scheduling import Built
from onward.optim.stepper import Stepper

_LEAP = 2  # A rate that would be multiplied by more than this has cooled down.


def check_new_length(stepper: Stepper, saved: dict[str, Any], path: str) -> None:
    """Call it once the schedule is in its place. `saved` is the stepper's state, and `path` its scheduler's key."""
    schedule, built = stepper.schedule, saved["built_schedule"] and Built(*saved["built_schedule"])
    if schedule is None or built is None or not isinstance(scheduler := schedule.scheduler, WarmupSchedule):
        return
    kind, description = built.kind, schedule.description
    then, now = built.state.get("max_iter"), scheduler.max_iter
    if isinstance(scheduler, WarmupStableDecayLR) and kind == type(scheduler).__name__ and now != ENDLESS:
        before, decay, left = built.state.get("decay_iter") or 0, scheduler.decay_iter or 0, now - schedule.steps
        is_new = then == ENDLESS or (then is not None and schedule.steps <= then - before and decay > before)
        if is_new and 0 < left < decay:
            raise RefusedError(
                f"a cool-down of {decay} iterations does not fit into the last {left}, so the rate would drop; "
                f"set {path}.decay_iter={left}, or make the run longer"
            )
    is_left_to_trainer = isinstance(description, dict) and "_target_" in description and "max_iter" not in description
    if then is None or now <= then or not is_left_to_trainer or kind != type(scheduler).__name__:
        return
    was, would_be = float(saved["settings"][0]["lr"]), float(stepper.optimizer.param_groups[0]["lr"])
    has_same_base = float(saved["built"][0]["lr"]) == float(stepper.settings_as_built[0]["lr"])
    if has_same_base and would_be > _LEAP * was:
        longer = "LENGTH" if now == ENDLESS else now
        raise RefusedError(
            f"the learning rate has cooled down to {was:.3g}, and in a longer run would jump to {would_be:.3g}; set "
            f"{path}.max_iter={then} to keep it low or {path}.max_iter={longer} to let it jump, "
            "or start a new run from a checkpoint before the cool-down"
        )
