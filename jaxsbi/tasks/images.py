"""The two case studies of Kühmichel et al. that use real pictures. They need the ``data`` extra."""

import functools
import gzip
import hashlib
import os
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import scipy  # loads ndimage, which is slow to import, on first use

from jaxsbi.arrays import as_count, as_float, map_in_chunks, require_key
from jaxsbi.compiling import jit
from jaxsbi.estimators.grids import along_sides
from jaxsbi.simulation import Simulations
from jaxsbi.tasks.task import Study

FASHION_URL = "http://fashion-mnist.s3-website.eu-central-1.amazonaws.com/"
# The published MD5 of each download, and the SHA-256 of its content, which repackaging does not change.
FASHION_FILES = {
    "train-images-idx3-ubyte.gz": (
        "8d4fb7e6c68d591d4c3dfef9ec88bf0d",
        "c59f468a2f672dc815687fe0f83887768d799fd8a3f3276145d20f83aa44d888",
    ),
    "t10k-images-idx3-ubyte.gz": (
        "bef4ecab320f06d8554ea6380940ec79",
        "5b4141f0afbad91edebe8549f8fcffe087ea10ca49f1dbef5c9a5cd8815ce37b",
    ),
}
_PHOTONS = 256
_PICTURES = {".jpg", ".jpeg", ".png", ".tif", ".tiff"}


def _read_fashion(name: str, folder: str | os.PathLike | None) -> np.ndarray:
    md5, sha256 = FASHION_FILES[name]
    if folder is None:
        import pooch

        path = Path(pooch.retrieve(FASHION_URL + name, f"md5:{md5}", name, pooch.os_cache("jaxsbi")))
    else:
        path = Path(folder) / name
    content = gzip.decompress(path.read_bytes())
    if hashlib.sha256(content).hexdigest() != sha256:
        raise ValueError(f"{path} is not Fashion-MNIST: its checksum differs.")
    return np.frombuffer(content, np.uint8, offset=16).reshape(-1, 28, 28)


def camera(key: jax.Array, picture: jax.Array) -> jax.Array:
    """Photon noise, half the brightness, then a Gaussian blur of 2.5 pixels with mirrored edges."""
    blurs = [
        as_float(scipy.ndimage.gaussian_filter1d(np.eye(side), 2.5, axis=0, radius=10))
        for side in picture.shape
    ]
    noisy = jnp.clip(jax.random.poisson(key, _PHOTONS * picture) / _PHOTONS, 0, 1)
    return along_sides(0.5 * noisy[..., None], *blurs)[..., 0]


@jit
def _photograph(key: jax.Array, pictures: jax.Array) -> tuple[jax.Array, jax.Array]:
    theta = jnp.pad(pictures / 255, ((0, 0), (2, 2), (2, 2)))
    return theta, map_in_chunks(lambda row: camera(*row), (jax.random.split(key, len(theta)), theta), 64)


def fashion_mnist(folder: str | os.PathLike | None = None) -> Study:
    """Deblurring Zalando's Fashion-MNIST (MIT licence), padded to 32×32.

    Args:
        folder: Where its ``.gz`` files are. By default they are downloaded once, to the user's cache.
    """
    read = functools.cache(functools.partial(_read_fashion, folder=folder))

    def pairs(key: jax.Array, n: int, test: bool = False) -> Simulations:
        require_key(key)
        pictures, keys = read(list(FASHION_FILES)[bool(test)]), jax.random.split(key)
        if (n := as_count(n, "n")) > len(pictures):
            raise ValueError(f"There are only {len(pictures):,} pictures; got n={n:,}.")
        return Simulations(
            *_photograph(keys[0], pictures[np.asarray(jax.random.permutation(keys[1], len(pictures)))[:n]])
        )

    return Study(pairs)


def _convert_to_rgb(image: Any) -> np.ndarray:
    """Return 8-bit RGB. Pillow's ``convert`` clips wider values to 255 instead of scaling them."""
    if image.mode.startswith("I;16"):
        return np.dstack([np.round(np.asarray(image) / 257).astype(np.uint8)] * 3)
    if image.mode in ("I", "F"):
        raise ValueError(
            f"{image.filename} has signed, 32-bit or floating-point pixels (mode {image.mode!r}), whose "
            "range is unknown. Save it with 8 or 16 unsigned bits per channel."
        )
    return np.asarray(image.convert("RGB"))


def _read_scenes(folder: Path, side: int) -> list[np.ndarray]:
    """Each satellite picture with its map, as six channels."""
    from PIL import Image

    satellites, maps = (
        {path.stem: path for path in sorted((folder / kind).glob("*")) if path.suffix.lower() in _PICTURES}
        for kind in ("satellite", "map")
    )
    if not satellites or set(satellites) != set(maps):
        raise ValueError(
            f"{folder} needs the folders satellite and map, with pictures of the same names. "
            f"Without a partner: {sorted(set(satellites) ^ set(maps))[:5]}."
        )
    scenes = []
    for name, path in satellites.items():
        with Image.open(path) as satellite, Image.open(maps[name]) as drawn:
            if satellite.size != drawn.size or min(satellite.size) < side:
                raise ValueError(
                    f"{name} must be one size in both folders, at least {side} pixels a side; "
                    f"got {satellite.size} and {drawn.size}."
                )
            scenes.append(np.dstack([_convert_to_rgb(satellite), _convert_to_rgb(drawn)]))
    return scenes


def map_to_satellite(folder: str | os.PathLike, side: int = 256, shrink: int = 1) -> Study:
    """θ is a crop of a satellite picture, and x is the same crop of its map. Crops are turned and flipped.

    Args:
        folder: It holds ``train`` and ``test``. Each holds ``satellite`` and ``map``, paired by name.
        side: Of a crop, in the pictures' pixels.
        shrink: Average this many pixels a side into one, afterwards.
    """
    if (side := as_count(side, "side")) % as_count(shrink, "shrink"):
        raise ValueError(f"shrink must divide side; got {shrink} and {side}.")
    read = functools.cache(lambda part: _read_scenes(Path(folder) / part, side))

    def pairs(key: jax.Array, n: int, test: bool = False) -> Simulations:
        require_key(key)
        scenes, small = read("test" if test else "train"), side // shrink
        crops = np.empty((as_count(n, "n"), small, small, 6), np.float32)
        for crop, choices in zip(
            crops, np.asarray(jax.random.randint(key, (len(crops), 5), 0, 2**30)), strict=True
        ):
            scene = scenes[choices[0] % len(scenes)]
            top, left = choices[1:3] % (np.array(scene.shape[:2]) - side + 1)
            cut = scene[top : top + side, left : left + side].reshape(small, shrink, small, shrink, 6)
            crop[:] = (
                np.rot90(cut.mean((1, 3), np.float32).round(), choices[3])[:: 1 if choices[4] % 2 else -1]
                / 255
            )
        return Simulations(crops[..., :3], crops[..., 3:])

    return Study(pairs)
