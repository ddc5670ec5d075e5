"""ALiBi's usual slopes."""

import numpy as np
from numpy.typing import NDArray


def usual_slopes(heads: int) -> NDArray[np.float64]:
    """A geometric series down to 2^-8. Heads beyond a power of two take the slopes halfway between."""
    power = 1 << (heads.bit_length() - 1)
    return np.exp2(-8 / power * np.concatenate([np.arange(power) + 1, np.arange(heads - power) + 0.5]))
