"""Independent random streams, each a pure function of the seed and a position.

Nothing random carries state from step to step, so variants that share a seed see the same
batches, and a resumed run continues exactly.
"""

import random
from collections.abc import Iterator
from contextlib import contextmanager
from typing import TYPE_CHECKING

import numpy as np
import xxhash

if TYPE_CHECKING:
    import torch


def derive_seed(seed: int, stream: str, position: int | str = 0) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed}/{stream}/{position}".encode()) >> 1


def random_stream(seed: int, stream: str, position: int | str = 0) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, stream, position))


def seed_global_generators(seed: int, device: torch.device | None = None) -> None:
    """Dropout draws from torch's, and users' code may draw from Python's or numpy's."""
    import torch

    random.seed(seed)
    np.random.seed(seed % 2**32)  # noqa: NPY002
    torch.default_generator.manual_seed(seed)
    if device and device.type == "cuda":
        torch.cuda.default_generators[device.index or 0].manual_seed(seed)


@contextmanager
def forked_generators(seed: int, device: torch.device | None = None) -> Iterator[None]:
    """Seed the global generators for this block, and leave them as they were."""
    import torch

    python, numpy = random.getstate(), np.random.get_state()  # noqa: NPY002
    try:
        with torch.random.fork_rng(devices=[device] if device and device.type == "cuda" else []):
            seed_global_generators(seed, device)
            yield
    finally:
        random.setstate(python)
        np.random.set_state(numpy)  # noqa: NPY002
