"""PASCAL VOC's segmentation pairs. A mask may hold class numbers, a palette's indices, or RGB colours."""

from pathlib import Path
from typing import NamedTuple

import numpy as np
from PIL import Image

from .files import DataError, find, read_lines

CLASSES = 21
IGNORED = 255


class Pair(NamedTuple):
    photo: Path
    mask: Path


def colour(label: int) -> tuple[int, ...]:
    """VOC deals a label's bits out to red, green and blue in turn, from each channel's top bit down."""
    return tuple(sum((label >> 3 * n + channel & 1) << 7 - n for n in range(3)) for channel in range(3))


def pairs(folder: Path, split: str) -> list[Pair]:
    """The pairs that the list `split`.txt names."""
    [listing] = find(folder, f"ImageSets/Segmentation/{split}.txt", "unpack VOC's trainval archive there")
    root, found = listing.parents[2], []
    for number, line in read_lines(listing):
        if not (fields := line.replace(",", " ").split()) or fields[0].startswith("#"):
            continue
        name = Path(fields[0].strip('"')).name.removesuffix(".jpg")  # some lists give both files' paths
        pair = Pair(root / "JPEGImages" / f"{name}.jpg", root / "SegmentationClass" / f"{name}.png")
        for path in pair:
            if not path.is_file():
                raise DataError(f"{listing}, line {number}: there is no {path}")
        found.append(pair)
    if not found:
        raise DataError(f"{listing} names no images")
    return found


def read(pair: Pair) -> tuple[np.ndarray, np.ndarray]:
    """Bytes: the photograph as (3, height, width), and each pixel's class or `IGNORED`."""
    photo, mask = _load(pair.photo), _load(pair.mask)
    if photo.size != mask.size:
        raise DataError(f"{pair.mask} has the size {mask.size}, but its photograph has {photo.size}")
    return np.array(photo.convert("RGB")).transpose(2, 0, 1), _labels(mask, pair.mask)


def _load(path: Path) -> Image.Image:
    try:
        with Image.open(path) as image:
            return image.copy()
    except (OSError, SyntaxError) as error:
        raise DataError(f"{path}: {error}") from None


def _labels(mask: Image.Image, path: Path) -> np.ndarray:
    known = [*range(CLASSES), IGNORED]
    if mask.mode in ("L", "I", "I;16"):
        labels = np.array(mask)
    else:
        # Colours come first, because an optimiser of PNG files renumbers the palette.
        rgb = np.array(mask.convert("RGB"), np.int32)
        packed, labels = rgb @ [1 << 16, 1 << 8, 1], np.full(rgb.shape[:2], -1)
        for label in known:
            labels[packed == int.from_bytes(bytes(colour(label)), "big")] = label
        if (labels < 0).any() and mask.mode == "P":
            labels = np.array(mask)
        elif (labels < 0).any() and (rgb == rgb[..., :1]).all():  # class numbers, saved as grey
            labels = rgb[..., 0]
    if len(wrong := np.argwhere(~np.isin(labels, known))):
        y, x = map(int, wrong[0])
        raise DataError(
            f"{path}, row {y}, column {x}: {mask.getpixel((x, y))} is none of VOC's classes; "
            "save masks losslessly, and resize them by nearest neighbour"
        )
    return labels.astype(np.uint8)
