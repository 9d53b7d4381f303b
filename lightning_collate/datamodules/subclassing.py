"""A DataModule's constructor, and what a user's subclass has added to ours."""

import functools
import inspect
from collections.abc import Callable, Collection
from typing import Any, TypeVar, dataclass_transform, overload

import attrs
from lightning.pytorch import LightningDataModule

from lightning_collate.errors import InputError, did_you_mean

Class = TypeVar("Class", bound=type)
OUR_PACKAGES = ("lightning_collate", "lightning", "builtins")


@overload
def with_options(cls: Class) -> Class: ...
@overload
def with_options(*, without: Collection[str]) -> Callable[[Class], Class]: ...
@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(attrs.field,))
def with_options(cls: Any = None, *, without: Collection[str] = ()) -> Any:
    """Give `cls` an `__init__` that takes its annotated attributes, and those of its bases.

    `help()`, editors and LightningCLI see each of them. An option that is not given takes the
    value that a subclass has set under its name, else its default.

    Args:
        cls: A DataModule class.
        without: Options of its bases that it does not take. They keep their defaults.
    """
    if cls is None:
        return functools.partial(with_options, without=without)

    hidden = {*without, *options_not_taken(cls.__mro__[1])}

    def hide(_: type, fields: list[Any]) -> list[Any]:
        return [field.evolve(init=False) if field.name in hidden else field for field in fields]

    # Not a dataclass: in a subclass of one, `save_hyperparameters` ignores its own arguments.
    plain: Any = {"slots": False, "eq": False, "repr": False, "match_args": False}
    cls = attrs.define(cls, kw_only=True, field_transformer=hide, **plain)
    cls.__init__ = _with_subclass_defaults(cls.__init__, attrs.fields(cls))
    return cls


def options_not_taken(kind: Any) -> list[str]:
    """The options of its bases that a class leaves out. It accepts their defaults alone."""
    fields = attrs.fields(kind) if isinstance(kind, type) and attrs.has(kind) else ()
    return [field.name for field in fields if not (field.init or field.name.startswith("_"))]


def _with_subclass_defaults(generated: Callable[..., None], fields: Any) -> Callable[..., None]:
    signature = inspect.signature(generated)
    options = [field.alias for field in fields if field.init]
    hidden = {field.name: field.default for field in fields if not field.init}

    @functools.wraps(generated)
    def init(self: Any, *args: Any, **keywords: Any) -> None:
        for name in [name for name in keywords if name not in options]:
            owner = type(self).__name__
            if name not in hidden:
                raise TypeError(f"{owner} has no option {name}{did_you_mean(name, options)}")
            # A config that extends the one of all tasks passes the defaults of all.
            if keywords.pop(name) != hidden[name]:
                raise InputError(f"{owner} does not take {name}: leave it unset")
        given = signature.bind(self, *args, **keywords).arguments
        del given["self"]
        stated = _stated_by_subclass(self, options)
        values = stated | given
        generated(self, **values)
        for name in stated.keys() & given.keys():
            if getattr(self, name) is stated[name]:  # the class attribute hides a property of ours
                setattr(self, name, values[name])

    init.__signature__ = signature  # type: ignore[attr-defined]
    return init


def _stated_by_subclass(instance: Any, options: list[str]) -> dict[str, Any]:
    """Class attributes, and attributes that were set before `super().__init__()`."""
    stated, ours = {}, our_class(type(instance))
    own = set(vars(instance)).union(*map(vars, users_classes(type(instance))))
    for name in filter(own.__contains__, options):
        value = inspect.getattr_static(instance, name, attrs.NOTHING)
        is_own = value is not inspect.getattr_static(ours, name, attrs.NOTHING)
        if is_own and not hasattr(value, "__get__"):  # a method or property is no value
            stated[name] = value
    return stated


def users_classes(kind: type) -> list[type]:
    """The classes that `kind` derives from, itself too, that are not ours or Lightning's."""
    return [each for each in kind.__mro__ if each.__module__.partition(".")[0] not in OUR_PACKAGES]


def our_class(kind: type) -> type:
    """The first class that `kind` derives from that is not a user's."""
    return next(each for each in kind.__mro__ if not users_classes(each))


def overrides(instance: object, name: str) -> bool:
    """Whether a user's subclass defines `name`."""
    return any(name in vars(each) for each in users_classes(type(instance)))


def users_settings(datamodule: Any) -> dict[str, Any]:
    """The class attributes, attributes and hyperparameters that a subclass has added."""
    constants = {
        name: value
        for kind in reversed(users_classes(type(datamodule)))
        for name, value in vars(kind).items()
        if isinstance(value, str | int | float) and not name.startswith("__")
    }
    settings = constants | dict(datamodule.hparams) | vars(datamodule)
    ours = _our_attributes(our_class(type(datamodule)))
    return {
        name: value
        for name, value in settings.items()
        if name not in ours
        and not name.startswith("_hparams")
        and not name.endswith("_dataset")
        # Whether a cached property has been read yet is no setting.
        and not isinstance(getattr(type(datamodule), name, None), functools.cached_property)
    }


def _our_attributes(kind: type) -> set[str]:
    """All of our own state is declared in fields."""
    names = {name for field in attrs.fields(kind) for name in (field.name, field.alias)}
    return names | vars(LightningDataModule()).keys()
