"""Constructor options that `help()`, editors and LightningCLI can see."""

import inspect
from typing import TYPE_CHECKING, Any, TypeVar, dataclass_transform

import attrs

from lightning_collate.errors import did_you_mean

Class = TypeVar("Class", bound=type)


@dataclass_transform(kw_only_default=True, eq_default=False, field_specifiers=(attrs.field,))
def with_options(cls: Class) -> Class:
    """Give `cls` an `__init__` that takes its annotated attributes, and those of its bases."""
    # Not a dataclass: in a subclass of one, `save_hyperparameters` ignores its own arguments.
    return attrs.define(cls, kw_only=True, slots=False, eq=False, repr=False, match_args=False)


class SuggestsOptions:
    """A base class whose constructor answers a misspelt keyword with a suggestion."""

    if not TYPE_CHECKING:  # type checkers would take this signature for the constructor's

        def __new__(cls, *args: Any, **options: Any) -> Any:
            known = inspect.signature(cls.__init__).parameters
            takes_any = any(each.kind is each.VAR_KEYWORD for each in known.values())
            for name in () if takes_any else options.keys() - known.keys():
                raise TypeError(f"{cls.__name__} has no option {name}{did_you_mean(name, known)}")
            return super().__new__(cls)
