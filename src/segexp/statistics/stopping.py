"""When `seed=auto` stops adding seeds.

Adding seeds until a verdict appears finds a winner among equals far too often. So a comparison
stops on the width of its interval, or on evidence much stronger than a verdict needs.
"""

import numpy as np
from numpy.typing import NDArray
from scipy import special

from segexp.statistics.estimates import ALPHA, Estimate

FIRST_SEEDS = 3
MAX_SEEDS = 10
OVERWHELMING_P = 0.001  # Haybittle and Peto's boundary

_UNLUCKY = 0.1


def next_count(seeds: int, max_seeds: int = MAX_SEEDS) -> int:
    """3, 5, 7, 10, 15 and so on: few looks at the data, and few waits in a cluster's queue."""
    return max(seeds, min(seeds + max(2, seeds // 2), max_seeds))


def needs_more_seeds(found: Estimate, margin: float, tests: int) -> NDArray[np.bool_]:
    """For comparisons in a family of `tests`. One without an interval yet needs more."""
    # Within half the margin, an interval excludes either zero or the margin, wherever it lies.
    critical = special.stdtrit(found.df, 1 - ALPHA / 2 / tests)
    # A few seeds can agree by chance, so their variance is taken at its upper bound.
    seed_variance = (
        found.seed_variance * found.seed_df / special.chdtri(found.seed_df, 1 - _UNLUCKY)
    )
    narrow = critical * np.sqrt(seed_variance + found.patient_variance) <= margin / 2
    size = np.abs(found.difference)
    clear = tests * found.p_beyond(np.maximum(size, margin - size)) < OVERWHELMING_P
    return ~narrow & ~clear & found.more_seeds_help(tests)
