"""Bundled configs, with their models and data."""

from importlib import import_module

from onward.config.sections import Config
from onward.errors import ConfigError

NAMES = ("gpt", "image-classifier")


def make_config(name: str) -> Config:
    if name not in NAMES:
        raise ConfigError(
            f"{name!r} is no config file and no recipe; give a .py or .yaml file, or one of: {', '.join(NAMES)}"
        )
    config: Config = import_module(f"onward.recipes.{name.replace('-', '_')}").make_config()
    return config
