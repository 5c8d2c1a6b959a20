"""Independent random streams, each a pure function of the seed and a position.

Nothing random carries state from step to step, so variants that share a seed see the same
batches, and a resumed run continues exactly.
"""

import numpy as np
import xxhash


def derive_seed(seed: int, stream: str, position: int | str = 0) -> int:
    return xxhash.xxh3_64_intdigest(f"{seed}/{stream}/{position}".encode()) >> 1


def random_stream(seed: int, stream: str, position: int | str = 0) -> np.random.Generator:
    return np.random.default_rng(derive_seed(seed, stream, position))
