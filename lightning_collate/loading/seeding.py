"""Randomness keyed by position, so that there is no generator state to save."""

import ctypes
import hashlib
import random
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import torch

CHUNK = 2**15  # samples at a time: temporaries then stay in the processor's cache
TwisterState = ctypes.c_char * (4 * 625)  # NumPy's `mt19937_state`: 624 words and a position


def derive_seed(*key: int | str) -> int:
    """32 bits hashed from the key: torch ignores the higher bits of a seed."""
    text = "/".join(map(str, key))
    return int.from_bytes(hashlib.blake2b(text.encode(), digest_size=4).digest(), "little")


def keyed_random(*key: int | str) -> np.random.Generator:
    return np.random.Generator(np.random.PCG64(derive_seed(*key)))


def seed_globals(seed: int) -> None:
    # `torch.manual_seed` visits every device and takes 200 times as long.
    torch.default_generator.manual_seed(seed)
    # All three are Mersenne Twisters: one seed would give them the same bits.
    np.random.seed(seed ^ 0x5BD1E995)
    random.seed(seed)


class globals_restored:
    """Leaves the CPU generators of torch, NumPy and Python as they were found."""

    __slots__ = ("_states",)

    def __enter__(self) -> None:
        self._states = torch.default_generator.get_state(), _saved_numpy(), random.getstate()

    def __exit__(self, *_: object) -> None:
        of_torch, restore_numpy, of_python = self._states
        torch.default_generator.set_state(of_torch)
        restore_numpy()
        random.setstate(of_python)


def _saved_numpy() -> Callable[[], object]:
    """What restores NumPy's generator. `get_state` and `set_state` would outlast a small batch."""
    legacy: Any = np.random  # NumPy's stubs leave out its functions for the bit generator.
    bits = legacy.get_bit_generator()
    if type(bits) is not np.random.MT19937:
        return partial(np.random.set_state, np.random.get_state(legacy=False))
    memory = TwisterState.from_address(bits.ctypes.state_address)
    state = memory.raw
    # Normal draws are made in pairs. One that takes no bits is the spare of the last pair.
    spare = np.random.standard_normal()
    has_spare = memory.raw == state

    def restore() -> None:
        legacy.set_bit_generator(bits)  # This forgets any spare.
        memory.raw = state
        if has_spare:
            legacy.set_state((*legacy.get_state()[:3], 1, spare))

    restore()
    return restore


def shuffled(count: int, random: np.random.Generator) -> np.ndarray:
    # Built on plain uniforms: NumPy may change `permutation`, and a resume must not notice.
    return order_by(lambda chunk: random.random(chunk.stop - chunk.start), count)


def order_by(keys_of: Callable[[slice], np.ndarray], count: int) -> np.ndarray:
    """A stable argsort of keys from 0 to 1. Sorting key and index as one integer is faster."""
    index_bits = count.bit_length()
    packed = np.empty(count, np.int64)
    for start in range(0, count, CHUNK):
        chunk = slice(start, min(start + CHUNK, count))
        keys = (keys_of(chunk) * 2.0 ** (62 - index_bits)).astype(np.int64)
        packed[chunk] = keys << index_bits | np.arange(chunk.start, chunk.stop)
    packed.sort()
    packed &= (1 << index_bits) - 1
    return packed
