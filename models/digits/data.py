"""The handwritten digits that scikit-learn ships: 1,797 images of 8x8 pixels, by E. Alpaydin and C. Kaynak (UCI)."""

import numpy as np
from sklearn.datasets import load_digits

_HELD_OUT_EVERY = 5


def digits(held_out: bool) -> tuple[np.ndarray, np.ndarray]:
    """Pixels in 0..1 as [images, 64], and labels. Training never sees the held-out fifth."""
    pixels, labels = load_digits(return_X_y=True)
    chosen = (np.arange(len(labels)) % _HELD_OUT_EVERY == 0) == held_out
    return (pixels[chosen] / 16).astype(np.float32), labels[chosen]
