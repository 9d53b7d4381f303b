"""A search's options, read from Hydra's override grammar, and the sampler that draws them."""

import math
import zlib
from dataclasses import dataclass
from typing import Any

import optuna
from hydra.core.override_parser.overrides_parser import OverridesParser
from hydra.utils import get_object, instantiate
from omegaconf import DictConfig, OmegaConf

from lightning_collate.app.overrides import key_of
from lightning_collate.errors import InputError

SEEDED_ONCE = (".GridSampler", ".QMCSampler")  # their seed fixes one order for the whole search


@dataclass
class Interval:
    low: Any
    high: Any
    step: Any = None
    log: bool = False

    @property
    def is_whole(self) -> bool:
        return all(isinstance(each, int) for each in (self.low, self.high, self.step or 1))


class Space:
    """`hydra.sweeper.params`, and then the command line, which wins for a key that both have."""

    def __init__(self, config: DictConfig, arguments: list[str]) -> None:
        self._config, sweeper = config, config.hydra.sweeper
        self.options: dict[str, Interval | list[Any]] = {}
        self.fixed: dict[str, str] = {}
        if sweeper.params is None:  # the form from before Hydra 1.2
            self.options = {key: _older(each) for key, each in (sweeper.search_space or {}).items()}
        params = [f"{key}={value}" for key, value in (sweeper.params or {}).items()]
        for override in OverridesParser.create().parse_overrides([*params, *arguments]):
            key = override.get_key_element()
            self.options = {k: v for k, v in self.options.items() if key_of(k) != key_of(key)}
            self.fixed.pop(key, None)
            if override.is_sweep_override():
                self.options[key] = _option(override)
            else:
                self.fixed[key] = str(override.input_line)

    def suggest(self, trial: optuna.Trial) -> None:
        """Draws the values that the trial does not have yet."""
        for key, option in self.options.items():
            if key in trial.params:
                continue
            try:
                if isinstance(option, list):
                    trial.suggest_categorical(key, option)
                elif option.is_whole:
                    step = option.step or 1
                    trial.suggest_int(key, option.low, option.high, step=step, log=option.log)
                else:
                    step = option.step
                    trial.suggest_float(key, option.low, option.high, step=step, log=option.log)
            except ValueError as error:
                raise InputError(f"cannot search over {key}: {error}") from error
        if extend := self._config.hydra.sweeper.custom_search_space:
            get_object(extend)(self._config, trial)

    def overrides(self, params: dict[str, Any]) -> list[str]:
        drawn = [key for key in sorted(params) if key not in self.fixed]
        return [*(f"{key}={params[key]}" for key in drawn), *self.fixed.values()]

    def sampler(self, trial: int = 0) -> optuna.samplers.BaseSampler:
        """Each trial has a seed of its own, or a continued search would repeat its first values."""
        options: Any = OmegaConf.to_container(self._config.hydra.sweeper.sampler, resolve=True)
        options = {key: value for key, value in options.items() if value is not None}
        if trial and "seed" in options and not options["_target_"].endswith(SEEDED_ONCE):
            options["seed"] = zlib.crc32(f"{options['seed']} {trial}".encode())
        if self.grid is None:
            return instantiate(options, _convert_="all")
        return instantiate(options | {"_partial_": True})(self.grid)

    @property
    def grid(self) -> dict[str, list[Any]] | None:
        """Each option's values, if the sampler is Optuna's grid."""
        if not self._config.hydra.sweeper.sampler["_target_"].endswith(".GridSampler"):
            return None
        return {key: _values(key, option) for key, option in self.options.items()}


def _option(override: Any) -> Interval | list[Any]:
    value = override.value()
    if override.is_interval_sweep():
        return Interval(value.start, value.end, log="log" in value.tags)
    if override.is_range_sweep() and not value.shuffle:
        return Interval(value.start, value.stop, value.step)
    # Optuna stores numbers and texts, so a list or a quoted text is kept as Hydra would read it.
    texts = list(override.sweep_string_iterator())
    values = (OverridesParser.create().parse_override(f"key={text}").value() for text in texts)
    return [v if isinstance(v, int | float) else t for v, t in zip(values, texts, strict=True)]


def _older(option: Any) -> Interval | list[Any]:
    if option.type == "categorical":
        return list(option.choices)
    kind = int if option.type == "int" else float
    step = option.get("step") and kind(option.step)
    return Interval(kind(option.low), kind(option.high), step, option.get("log", False))


def _values(key: str, option: Interval | list[Any]) -> list[Any]:
    if isinstance(option, list):
        return option
    if not (option.step or option.is_whole):
        raise InputError(f"the grid sampler needs choices or a range for {key}, not an interval")
    step = option.step or 1
    count = math.ceil(round((option.high - option.low) / step, 9))
    return [option.low + n * step for n in range(count)]
