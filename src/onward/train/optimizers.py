"""Building the optimizers and their schedulers."""

import logging
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward.checkpoint.weights import own_name
from onward.config.describe import describe
from onward.config.lazy import Call
from onward.config.nodes import is_lazy
from onward.config.sections import Config
from onward.errors import ConfigError
from onward.optim.schedules import WarmupSchedule
from onward.optim.stepper import Stepper, rebind
from onward.shards import is_split
from onward.train.parts import SINGLE, build_part, by_name, path_of

if TYPE_CHECKING:
    from onward.train.trainer import Trainer

logger = logging.getLogger(__name__)


def build_optimizer(node: Any, path: str, model: nn.Module) -> Any:
    if not is_lazy(node):
        return node
    call = Call(node, path)
    trainable = [parameter for parameter in model.parameters() if parameter.requires_grad]
    given: dict[str, Any] = {"model": model} if "model" in call.named and "model" not in node else {}
    if "params" in node:
        if is_lazy(inner := node["params"]) and "model" in Call(inner, f"{path}.params").named:
            given["params"] = build_part(inner, f"{path}.params", model=model)
    elif "params" in call.named:
        given["params"] = trainable
    elif "model" not in given and "_args_" not in node:
        return build_part({**node, "_partial_": False}, path, trainable, **given)
    if "params" in given and is_split(model):  # A stage may have none of them.
        given["params"] = list(given["params"]) or [{"params": []}]
    return build_part({**node, "_partial_": False}, path, **given)


def build_scheduler(node: Any, path: str, optimizer: Any, max_iter: int | None) -> Any:
    if not is_lazy(node):
        return node
    call = Call(node, path)
    given: dict[str, Any] = {}
    if "max_iter" in call.named and "max_iter" not in node:
        given["max_iter"] = max_iter
    node = {**node, "_partial_": False}
    if isinstance(inner := node.get("schedulers"), list | tuple):  # SequentialLR and ChainedScheduler.
        given["schedulers"] = [build_scheduler(each, f"{path}.schedulers", optimizer, max_iter) for each in inner]
    if "optimizer" in call.named:
        return build_part(node, path, optimizer=optimizer, **given)
    return build_part(node, path, optimizer, **given)


def build_steppers(
    trainer: "Trainer", config: Config, model: nn.Module, as_built: dict[str, nn.Parameter], validates: bool
) -> list[Stepper]:
    parameters = {own_name(name): parameter for name, parameter in model.named_parameters()}
    built = trainer.build_optimizer(config, model)
    steppers = {}
    for name, optimizer in (by_name(built) or {SINGLE: None}).items():
        if not isinstance(optimizer, torch.optim.Optimizer):
            raise ConfigError(
                f"{path_of('optimizer', name)} is a {type(optimizer).__name__}; "
                "give a LazyCall of a torch optimizer (in YAML, a mapping with _target_)"
            )
        if isinstance(optimizer, torch.optim.LBFGS):
            raise ConfigError("LBFGS evaluates the loss again within its step, which Onward does not; choose another")
        if as_built:
            rebind(optimizer, as_built, dict(model.named_parameters()))
        steppers[name] = Stepper(name, optimizer, parameters, "lr" if name == SINGLE else f"lr_{name}")
    _check_shares(steppers, parameters)
    nodes = by_name(config.scheduler)
    for name, scheduler in by_name(trainer.build_scheduler(config, built)).items():
        path = path_of("scheduler", name)
        stepper = next(
            (each for each in steppers.values() if each.optimizer is getattr(scheduler, "optimizer", None)), None
        )
        if stepper is None or stepper.scheduler is not None:
            raise ConfigError(f"{path} must be the one scheduler of one of the run's optimizers; make it a LazyCall")
        interval = "iteration" if isinstance(scheduler, WarmupSchedule) else config.trainer.scheduler_interval
        if interval is None:
            raise ConfigError(
                f"Onward cannot know how often {type(scheduler).__name__} should step; "
                "set trainer.scheduler_interval to iteration, epoch or validation"
            )
        stepper.attach(scheduler, interval, describe(nodes.get(name, nodes.get(SINGLE)), path))
        _check_foreign(scheduler, interval, config, path)
        if (interval == "validation" and not validates) or (stepper.watches_metric and interval != "validation"):
            raise ConfigError(
                f"{path} steps on validations; give a dataloader_val and trainer.scheduler_interval=validation"
            )
    return list(steppers.values())


def _check_shares(steppers: dict[str, Stepper], parameters: dict[str, nn.Parameter]) -> None:
    """No parameter belongs to two optimizers."""
    owners: dict[nn.Parameter, list[str]] = {}
    for name, stepper in steppers.items():
        for parameter in {each for group in stepper.optimizer.param_groups for each in group["params"]}:
            owners.setdefault(parameter, []).append(name)
    for name, parameter in parameters.items():
        if len(owned := owners.get(parameter, ())) > 1:
            raise ConfigError(
                f"{name} is in the optimizers {' and '.join(owned)}, and would be updated twice; give it to one"
            )


def _check_foreign(scheduler: Any, interval: str, config: Config, path: str) -> None:
    if isinstance(scheduler, ReduceLROnPlateau) and scheduler.mode != config.checkpoint.mode:
        raise ConfigError(f"{path} watches checkpoint.monitor the wrong way; set {path}.mode={config.checkpoint.mode}")
    for name in ("T_max", "total_steps", "total_iters") if interval != "iteration" else ():
        if getattr(scheduler, name, None) == config.trainer.max_iter:
            logger.warning(
                "%s.%s is the run's length in iterations, and it steps by %s; correct one", path, name, interval
            )
