"""A job: all that the loop works on, built from the config and saved in a checkpoint."""

import contextlib
import copy
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

import torch
from torch import nn

from onward import telemetry
from onward.checkpoint.custom import Checkpointer
from onward.checkpoint.format import Snapshot
from onward.checkpoint.weights import Switches, own_name, weights_of
from onward.config.describe import describe
from onward.config.lazy import locate
from onward.config.nodes import rebuild
from onward.config.resolve import LENGTH
from onward.config.sections import CheckpointConfig, Config
from onward.data.feed import Feed
from onward.data.loaders import make_feed
from onward.data.seeds import Purpose, plant, seed_plainly
from onward.errors import ConfigError
from onward.optim.ema import Ema
from onward.optim.schedules import WarmupSchedule
from onward.optim.stepper import Stepper
from onward.optim.updater import Updater
from onward.parallel.layout import Layout
from onward.train.callbacks import Hooks
from onward.train.context import Context
from onward.train.logbook import Logbook
from onward.train.parts import SINGLE, build_part, by_name, path_of
from onward.train.sizes import Sizes
from onward.train.step import Step
from onward.train.stopping import Stopper

if TYPE_CHECKING:
    from onward.train.trainer import Trainer


@dataclass
class Validations:
    owed: bool = False  # One is due at the current iteration, and has not been completed.
    count: int = 0  # Completed ones, without that before training.
    last_iteration: int | None = None


class Job:
    def __init__(
        self, trainer: "Trainer", run_dir: Path, device: torch.device, layout: Layout, stopper: Stopper
    ) -> None:
        config = trainer.config
        seed = config.trainer.seed
        self.layout, self.stopper, self.logbook = layout, stopper, Logbook(layout)
        with telemetry.dataloader_init():
            self.feed, self.validation_feed = _build_feeds(trainer)
        self.sizes = Sizes.of(config.trainer, self.feed)
        config = _with_length(config, self.sizes.max_iter)
        with telemetry.model_init():
            seed_plainly(seed)
            self.model = _module(trainer.build_model(config), "model").to(device).train()
            if any(map(nn.parameter.is_lazy, self.model.parameters())):
                raise ConfigError(
                    "the model has lazy parameters; call it once on a sample in the function that builds it"
                )
            plant(seed, Purpose.BUILD, 1, device=device)
            frozen = {
                name: _frozen(node, name, device) for name, node in config.frozen_models.items() if node is not None
            }
            graph = trainer.build_graph(config, self.model)
        with telemetry.optimizer_init():
            steppers = _build_steppers(trainer, config, self.model, self.validation_feed is not None)
            self.updater = Updater(config.trainer, steppers, self.model, device)
        self.updater.clear_gradients()  # A ready-made model may come with some.
        self.switches = Switches(self.model)
        self.ema: Ema | None = None
        if config.trainer.ema.on:
            named = {own_name(name): each for name, each in self.model.named_parameters(remove_duplicate=False)}
            self.ema = Ema(config.trainer.ema, named, [stepper.optimizer for stepper in steppers])
        self.checkpointer = _checkpointer(config.checkpoint.type)
        self.origin = 0  # The iteration at which the run began.
        self.ctx = Context(
            config=config,
            run_dir=run_dir,
            device=device,
            rank=layout.rank,
            model=graph,
            frozen_models=frozen,
            optimizers={stepper.name: stepper.optimizer for stepper in steppers},
            max_iter=self.sizes.max_iter,
            _logbook=self.logbook,
            _stopper=stopper,
        )
        self.step = Step(self.ctx, trainer.get_batch)
        callbacks = {str(name): node for name, node in config.trainer.callbacks.items() if node is not None}
        self.hooks = Hooks(
            {name: build_part(node, f"trainer.callbacks.{name}") for name, node in callbacks.items()}, self.ctx
        )
        self.validations = Validations(owed=not config.trainer.skip_first_validation)

    @property
    def finished(self) -> bool:
        return self.sizes.reached(self.ctx.iteration, self.ctx.epoch)

    def close(self) -> None:
        self.feed.close()
        self.updater.clear_gradients()
        for stepper in self.updater.steppers:
            stepper.close()

    def data_identity(self) -> dict[str, Any]:
        size = self.sizes.global_batch or f"{self.sizes.micro_batches} micro-batches"
        return {**self.feed.identity(), "global batch": size, "trainer.seed": self.ctx.config.trainer.seed}

    def snapshot(self) -> Snapshot:
        shared = {
            "model": weights_of(self.model),
            "switches": self.switches.state_dict(),
            "optimizers": {stepper.name: stepper.state_dict() for stepper in self.updater.steppers},
            "ema": self.ema and self.ema.state_dict(),
            "scaler": self.updater.scaler.state_dict(),
            "progress": {
                "iteration": self.ctx.iteration,
                "origin": self.origin,
                "options": one_time_options(self.ctx.config.checkpoint),
                "micro_batches": self.sizes.micro_batches,
                "validations": vars(self.validations),
                "metrics": self.logbook.latest(),
                "data": self.data_identity(),
            },
        }
        own = {"data": self.feed.state_dict(), "callbacks": self.hooks.state_dict()}
        return Snapshot.of(shared, own, self.layout.rank)

    def averaged(self) -> contextlib.AbstractContextManager[None]:
        """The model has its EMA for weights meanwhile, if the run keeps one."""
        return contextlib.nullcontext() if self.ema is None else self.ema.applied()


def one_time_options(config: CheckpointConfig) -> list[str]:
    """A checkpoint notes them, so that they do not act on it again."""
    return [*config.keys_not_to_resume, *["load_ema_to_reg"] * config.load_ema_to_reg]


def _checkpointer(node: Any) -> Checkpointer | None:
    found = locate(build_part(node, "checkpoint.type"), "checkpoint.type")
    found = found() if isinstance(found, type) and issubclass(found, Checkpointer) else found
    if found is not None and not isinstance(found, Checkpointer):
        raise ConfigError(f"checkpoint.type is {found!r}; it must be a subclass of onward.Checkpointer")
    return found


def _with_length(config: Config, max_iter: int | None) -> Config:
    """Builders and callbacks find the length in `trainer.max_iter`, also if it was given in epochs."""
    config = copy.copy(config)
    config.trainer = copy.copy(config.trainer)
    config.trainer.max_iter = max_iter

    def filled(_: object, value: Any) -> Any:
        if not (isinstance(value, str) and value == LENGTH):
            return rebuild(value, filled)
        if max_iter is None:
            raise ConfigError(f"scheduler uses {LENGTH}, and data without a length does not tell it; set that field")
        return max_iter

    config.scheduler = filled(None, config.scheduler)
    config.freeze()
    return config


def _build_feeds(trainer: "Trainer") -> tuple[Feed, Feed | None]:
    config, seed = trainer.config, trainer.config.trainer.seed
    plant(seed, Purpose.BUILD, 0)
    feed = make_feed(trainer.build_train_loader(config), seed, "dataloader_train")
    plant(seed, Purpose.BUILD, 0)  # The same again, so that the two halves of a random split never overlap.
    loader = trainer.build_val_loader(config) if config.trainer.run_validation else None
    return feed, None if loader is None else make_feed(loader, seed, "dataloader_val")


def _module(built: Any, path: str) -> nn.Module:
    if not isinstance(built, nn.Module):
        raise ConfigError(f"{path} is a {type(built).__name__}; it must be, or build, a torch.nn.Module")
    return built


def _frozen(node: Any, name: str, device: torch.device) -> nn.Module:
    path = f"frozen_models.{name}"
    return _module(build_part(node, path), path).to(device).eval().requires_grad_(False)


def _build_steppers(trainer: "Trainer", config: Config, model: nn.Module, validates: bool) -> list[Stepper]:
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
        steppers[name] = Stepper(name, optimizer, parameters)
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
        if (interval == "validation" and not validates) or (stepper.watches_metric and interval != "validation"):
            raise ConfigError(
                f"{path} steps on validations; give a dataloader_val and trainer.scheduler_interval=validation"
            )
    return list(steppers.values())
