"""The colour autocorrelogram, a feature vector that says how each colour clusters in an image."""

from collections.abc import Iterator

import numpy as np
from PIL import Image

HUES = 8
SATURATIONS = 2
VALUES = 2
N_COLOURS = HUES * SATURATIONS * VALUES
MAX_DISTANCE = 6
FEATURE_NAMES = [
    f"h{hue}s{saturation}v{value}_d{distance + 1}"
    for hue, saturation, value, distance in np.ndindex(HUES, SATURATIONS, VALUES, MAX_DISTANCE)
]


def autocorrelogram(image: Image.Image | np.ndarray) -> np.ndarray:
    """Compute an image's colour autocorrelogram, for 32 HSV colours at distances 1 to 6.

    Entry (colour, k) is the probability that a pixel at chessboard distance k from a pixel of that colour has the same
    colour, over the pairs of pixels inside the image. It is 0 for a colour that doesn't occur.

    Args:
        image: a Pillow image; or an array (height, width) or (height, width, 3 or 4), of integers up to 255 or floats
            up to 1.

    Returns:
        (192,): the entries, with the distance varying fastest.

    Examples:
        >>> black = autocorrelogram(np.zeros((16, 16, 3)))
        >>> black.shape, black[:7].tolist()
        ((192,), [1.0, 1.0, 1.0, 1.0, 1.0, 1.0, 0.0])
    """
    colours = quantise(image)
    height, width = colours.shape
    padded = np.pad(colours, MAX_DISTANCE, constant_values=N_COLOURS)
    flat = colours.ravel().astype(np.intp)
    features = np.zeros((N_COLOURS, MAX_DISTANCE))
    for k in range(1, MAX_DISTANCE + 1):
        matches = np.zeros(colours.shape, np.uint8)
        for down, right in _half_ring(k):
            top = MAX_DISTANCE + down
            left = MAX_DISTANCE + right
            matches += (padded[top : top + height, left : left + width] == colours).view(np.uint8)
        ring = _square_area(colours.shape, k) - _square_area(colours.shape, k - 1)
        pairs = np.bincount(flat, ring.ravel(), N_COLOURS)
        features[:, k - 1] = 2 * np.bincount(flat, matches.ravel(), N_COLOURS) / np.maximum(pairs, 1)
    return features.ravel()


def quantise(image: Image.Image | np.ndarray) -> np.ndarray:
    """(height, width): the number of each pixel's HSV bin, in which hue varies slowest and value fastest."""
    picture = image if isinstance(image, Image.Image) else _from_array(image)
    hue, saturation, value = (np.asarray(band) for band in to_rgb(picture).convert("HSV").split())
    return (hue // (256 // HUES) * SATURATIONS + saturation // (256 // SATURATIONS)) * VALUES + value // (256 // VALUES)


def to_rgb(image: Image.Image) -> Image.Image:
    """Convert to 8-bit RGB, with transparent parts shown on white."""
    if image.mode.startswith("I;16"):  # Pillow would clip these to white.
        image = Image.fromarray((np.asarray(image) >> 8).astype(np.uint8))
    elif image.mode in ("I", "F"):
        image = _from_array(np.asarray(image))
    if image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    return image.convert("RGB")


def _from_array(image: np.ndarray) -> Image.Image:
    """Check an array of pixels, and convert it to an 8-bit image."""
    pixels = np.asarray(image)
    if pixels.ndim < 2 or pixels.shape[2:] not in ((), (3,), (4,)) or pixels.size == 0:
        raise ValueError(f"A picture must have shape (height, width) or (height, width, 3 or 4), not {pixels.shape}.")
    top = 255 if pixels.dtype.kind in "iu" else 1
    if pixels.dtype.kind not in "biuf" or not ((pixels >= 0) & (pixels <= top)).all():
        raise ValueError("A picture must hold integers from 0 to 255 or floats from 0 to 1. Rescale its pixels.")
    return Image.fromarray(np.rint(pixels * (255 / top)).astype(np.uint8))


def _half_ring(k: int) -> Iterator[tuple[int, int]]:
    """Yield one of each opposite pair of offsets at distance k. Half suffice, as a match counts for both pixels."""
    for i in range(-k, k):
        yield k, i
        yield i + 1, k


def _square_area(shape: tuple[int, ...], k: int) -> np.ndarray:
    """Count, for each pixel, the pixels of the picture within distance k of it."""
    rows, columns = (np.minimum(np.arange(n), k) + np.minimum(np.arange(n)[::-1], k) + 1.0 for n in shape)
    return np.outer(rows, columns)
