"""Building the feeds of training, validation and the test."""

from typing import TYPE_CHECKING

from onward.data.feed import Feed, Share
from onward.data.loaders import make_feed
from onward.data.seeds import Purpose, plant
from onward.errors import ConfigError
from onward.parallel.layout import Layout
from onward.train.parts import by_name, path_of

if TYPE_CHECKING:
    from onward.train.trainer import Trainer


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
    if config.trainer.run_validation and not others["val"] and (monitor := config.checkpoint.monitor) != "val_loss":
        raise ConfigError(
            f"checkpoint.monitor={monitor} is looked at after validations, and there are none; give a dataloader_val"
        )
    return feed, others
