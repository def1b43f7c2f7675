"""Building a job's data, model and optimizers through the trainer's builders, each from its own seed."""

import contextlib
import copy
import logging
from typing import TYPE_CHECKING, Any

import torch
from torch import nn
from torch.optim.lr_scheduler import ReduceLROnPlateau

from onward.checkpoint.custom import Checkpointer
from onward.checkpoint.weights import own_name
from onward.config.describe import describe
from onward.config.lazy import locate
from onward.config.nodes import rebuild
from onward.config.resolve import LENGTH
from onward.config.sections import Config
from onward.data.feed import Feed, Share
from onward.data.loaders import make_feed
from onward.data.seeds import Purpose, plant, seed_plainly
from onward.errors import ConfigError
from onward.optim.schedules import WarmupSchedule
from onward.optim.stepper import Stepper, rebind
from onward.parallel.layout import Layout
from onward.parallel.meta import Materializer, without_weights
from onward.train.parts import SINGLE, build_part, by_name, path_of

if TYPE_CHECKING:
    from onward.train.trainer import Trainer

logger = logging.getLogger(__name__)


def build_checkpointer(node: Any) -> Checkpointer | None:
    found = locate(build_part(node, "checkpoint.type"), "checkpoint.type")
    found = found() if isinstance(found, type) and issubclass(found, Checkpointer) else found
    if found is not None and not isinstance(found, Checkpointer):
        raise ConfigError(f"checkpoint.type is {found!r}; it must be a subclass of onward.Checkpointer")
    return found


def with_length(config: Config, max_iter: int) -> Config:
    """Builders and callbacks find the length in `trainer.max_iter`, also if it was given in epochs."""
    config = copy.copy(config)
    config.trainer = copy.copy(config.trainer)
    config.trainer.max_iter = max_iter

    def filled(_: object, value: Any) -> Any:
        if not (isinstance(value, str) and value == LENGTH):
            return rebuild(value, filled)
        return max_iter

    config.scheduler = filled(None, config.scheduler)
    config.freeze()
    return config


def build_feeds(trainer: "Trainer", layout: Layout) -> tuple[Feed, dict[str, dict[str, Feed]]]:
    """That for training, and those of the kinds val and test by name."""
    config, seed = trainer.config, trainer.config.trainer.seed
    world = layout.world
    share = Share(layout.data_rank, layout.shape.data, str(layout.shape) * (world.size > 1), world.gather, world.most)
    plant(seed, Purpose.BUILD, 0)
    feed = make_feed(trainer.build_train_loader(config), seed, "dataloader_train", share)
    others: dict[str, dict[str, Feed]] = {}
    for kind, builder in (("val", trainer.build_val_loader), ("test", trainer.build_test_loader)):
        plant(seed, Purpose.BUILD, 0)  # The same again, so that the parts of a random split never overlap.
        loaders = by_name(builder(config) if kind == "test" or config.trainer.run_validation else None)
        others[kind] = {
            name: make_feed(each, seed, path_of(f"dataloader_{kind}", name), share) for name, each in loaders.items()
        }
    if config.trainer.early_stopping._on and not others["val"]:
        raise ConfigError("trainer.early_stopping goes by validations, and there are none; give a dataloader_val")
    return feed, others


def _module(built: Any, path: str) -> nn.Module:
    if not isinstance(built, nn.Module):
        raise ConfigError(f"{path} is a {type(built).__name__}; it must be, or build, a torch.nn.Module")
    return built


def build_model(trainer: "Trainer", config: Config, layout: Layout) -> tuple[nn.Module, dict[str, nn.Parameter]]:
    """This rank's part of it. For a ready-made optimizer, also its parameters as they were before it was cut up."""
    seed, on_meta = config.trainer.seed, config.model_parallel.build_on_meta
    seed_plainly(seed)
    with without_weights() if on_meta else contextlib.nullcontext():
        model = _module(trainer.build_model(config), "model").train()
    if any(map(nn.parameter.is_lazy, model.parameters())):
        raise ConfigError("the model has lazy parameters; call it once on a sample in the function that builds it")
    if not on_meta and any(each.is_meta for each in model.parameters()):
        raise ConfigError("the model's parameters are on the meta device; set model_parallel.build_on_meta=true")
    ready_made = any(isinstance(each, torch.optim.Optimizer) for each in by_name(config.optimizer).values())
    as_built = dict(model.named_parameters()) if ready_made else {}
    layout.prepare(model, Materializer(model, lambda index: plant(seed, Purpose.BUILD, 2, index)))
    return model, as_built


def build_frozen_models(config: Config, device: torch.device, model: nn.Module) -> dict[str, nn.Module]:
    return {name: _frozen(node, name, device, model) for name, node in config.frozen_models.items() if node is not None}


def _frozen(node: Any, name: str, device: torch.device, model: nn.Module) -> nn.Module:
    path = f"frozen_models.{name}"
    module = _module(build_part(node, path), path)
    if {each for each in model.parameters() if each.requires_grad} & set(module.parameters()):
        raise ConfigError(f"{path} shares parameters with the model, which would be frozen too; give it a copy")
    return module.to(device).eval().requires_grad_(False)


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
