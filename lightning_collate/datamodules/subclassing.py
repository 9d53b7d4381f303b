"""Makes the usual ways of subclassing a DataModule take effect, or say that they do not."""

import re
import warnings
from difflib import get_close_matches
from functools import cached_property
from typing import TYPE_CHECKING, Any

import attrs
from lightning.pytorch import LightningDataModule

from lightning_collate.errors import InputError
from lightning_collate.options import SuggestsOptions

PLAIN = (str, int, float, type(None))
# These are read for each new loader, so they may change at any time.
LIVE_OPTIONS = ("batch_size", "max_tokens", "num_workers", "pin_memory", "group", "randomness")


class NotInitialised(InputError, AttributeError):
    """An AttributeError too, so that `hasattr` and `getattr` work as usual."""


class SubclassableDataModule(SuggestsOptions, LightningDataModule):
    """Lets a class attribute, an attribute set early, or `hparams` set an option."""

    def __init_subclass__(cls, **options: Any) -> None:
        super().__init_subclass__(**options)
        hooks = [n for base in cls.__mro__[1:] for n, v in vars(base).items() if callable(v)]
        for name, value in vars(cls).items() if cls in users_classes(cls) else ():
            close = get_close_matches(name, hooks, n=1, cutoff=0.93)
            if callable(value) and close and close != [name] and not name.startswith("_"):
                message = f"{cls.__name__}.{name} overrides nothing; did you mean {close[0]}?"
                warnings.warn(message, stacklevel=2)

    if not TYPE_CHECKING:

        def __new__(cls, *args: Any, **options: Any) -> Any:
            # Configs pass every option, so our own default cannot outrank a class attribute.
            stated = class_attributes(cls)
            for option in attrs.fields(cls) if stated and options else ():
                name, default = option.alias, option.default
                own, given = stated.get(name, default), options.get(name)
                if given is not None and given is default and own != default:
                    message = f"{name}={given!r} has no effect, as {cls.__name__} sets {own!r}"
                    warnings.warn(f"{message}: set it in __init__ or the config", stacklevel=2)
            return super().__new__(cls, *args, **options)

    def __attrs_pre_init__(self) -> None:
        self._set_early = dict(vars(self))
        LightningDataModule.__init__(self)

    def __attrs_post_init__(self) -> None:
        stated = {k: v for c in users_classes(type(self))[::-1] for k, v in vars(c).items()}
        stated |= self._set_early
        for option in self._options.values():
            value = stated.get(option.alias, option.default)
            is_method = hasattr(value, "__get__")
            if not is_method and getattr(self, option.name) is option.default:
                setattr(self, option.name, value)
        self._seen_hparams: dict[str, Any] = {}
        self.check_options()
        self._our_attributes = {*vars(self), "_our_attributes"} - self._set_early.keys()

    if not TYPE_CHECKING:  # type checkers would accept any attribute

        def __getattr__(self, name: str) -> Any:
            if "_set_early" not in vars(self):
                owner = type(self).__name__
                raise NotInitialised(f"{owner}.__init__ must call super().__init__() first")
            return object.__getattribute__(self, name)

    def check_options(self) -> None:
        """Raise `InputError` for a wrong option. The constructor calls it last."""

    @property
    def _options(self) -> dict[str, Any]:
        return {option.alias: option for option in attrs.fields(type(self)) if option.init}  # type: ignore[arg-type]

    def _users_settings(self) -> dict[str, Any]:
        """The attributes and hyperparameters that a subclass has added."""
        ours = self._our_attributes | self._options.keys()
        ours |= {name for name in vars(self) if re.search("^_hparams|_dataset$", name)}
        ours |= {n for n in vars(self) if isinstance(getattr(type(self), n, None), cached_property)}
        added = {k: v for k, v in {**self.hparams, **vars(self)}.items() if k not in ours}
        return {k: v for k, v in class_attributes(type(self)).items() if k not in ours} | added

    def _follow_hparams(self) -> None:
        """People, and Lightning's Tuner, change `hparams` and expect the next loader to follow."""
        options = self._options
        for name in options.keys() & self.hparams.keys():
            value, own = self.hparams[name], getattr(self, options[name].name)
            before = self._seen_hparams.get(name, self.hparams_initial.get(name, attrs.NOTHING))
            self._seen_hparams[name] = value
            if not isinstance(value, PLAIN) or value in (own, getattr(self, name, own)):
                continue
            advice = f"pass it on, as in super().__init__({name}=...)"
            if value != before and name not in LIVE_OPTIONS:
                raise InputError(f"hparams.{name} cannot be changed afterwards: {advice}")
            if value != before:
                setattr(self, name, value)
            elif own is options[name].default:
                message = f"hparams.{name}={value!r} has no effect on the option of that name"
                warnings.warn(f"{message}: {advice}, or rename yours", stacklevel=2)


def users_classes(kind: type) -> list[type]:
    """The classes that `kind` derives from, itself too, that are not ours or Lightning's."""
    packages = ("lightning_collate", "lightning", "builtins")
    return [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in packages]


def class_attributes(kind: type) -> dict[str, Any]:
    """The numbers, texts and flags that users' classes set in their bodies."""
    stated = {k: v for each in users_classes(kind)[::-1] for k, v in vars(each).items()}
    return {k: v for k, v in stated.items() if isinstance(v, str | int | float) and k[:2] != "__"}


def is_users(instance: object, name: str) -> bool:
    """Whether a user's subclass defines `name`."""
    return any(name in vars(each) for each in users_classes(type(instance)))
