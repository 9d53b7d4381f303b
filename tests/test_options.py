import inspect
import pickle

import pytest

from lightning_collate.options import SuggestsOptions, with_options


@with_options
class Base(SuggestsOptions):
    batch_size: int = 4


@with_options
class Derived(Base):
    tokenizer: str = "words"


class Plain(Derived):
    pass


def test_a_signature_shows_inherited_options_with_their_types_and_defaults():
    shown = str(inspect.signature(Plain))
    assert shown == "(*, batch_size: int = 4, tokenizer: str = 'words') -> None"
    assert pickle.loads(pickle.dumps(Plain(batch_size=2))).batch_size == 2


def test_a_misspelt_option_gets_a_suggestion():
    with pytest.raises(TypeError, match="Plain has no option batch_sise; did you mean batch_size"):
        Plain(batch_sise=2)
