"""The case studies and their exact posteriors."""

import gzip
import hashlib
import http.server
import threading
from functools import partial

import jax
import numpy as np
import pooch
import pytest
from helpers import KEY
from PIL import Image
from scipy import ndimage, stats

from jaxsbi import tasks
from jaxsbi.tasks import images
from jaxsbi.tasks.covariance import VARIANCES


def test_the_covariance_and_its_posterior():
    study = tasks.correlated_gaussian()
    data = study.pairs(KEY, 50)
    assert (data.theta.shape, np.count_nonzero(data.theta[0]), len(np.unique(data.x[0]))) == (
        (50, 2080),
        288,
        8,
    )
    samples, expected = (
        study.reference(KEY, np.full(64, 3.0), 3000)[:, VARIANCES],
        stats.invgamma(15.5, scale=48),
    )
    assert stats.kstest(expected.cdf(samples.ravel()) / expected.cdf(4), "uniform").pvalue > 0.001


def test_the_random_field_has_its_published_spectrum():
    fields = np.asarray(tasks.random_field().reference(KEY, [0, 3], 4000))
    power = np.mean(np.abs(np.fft.fft2(fields, norm="ortho")) ** 2, 0)
    assert (fields.std(), power[0, 1], power[16, 16]) == pytest.approx(
        (0.10023, 1.18519, 1.0230e-4), rel=0.06
    )
    assert power[0, 0] < 1e-10


def test_the_lognormal_field_is_skewed_and_not_stationary():
    fields = np.asarray(tasks.lognormal_field().reference(KEY, [-0.7, 0.7], 1000))
    assert fields[..., -1].std() > 3 * fields[..., 0].std()
    assert stats.skew(fields[..., -1].ravel()) > 1


@pytest.mark.computes
def test_the_autoregression_reference_is_calibrated():
    task = tasks.autoregression(30)

    def rank(key):
        keys = jax.random.split(key, 3)
        theta = task.prior.sample(keys[0])
        return (task.reference(keys[1], task.simulator(keys[2], theta), 200) < theta).mean(0)

    assert stats.kstest(np.ravel(jax.lax.map(rank, jax.random.split(KEY, 200))), "uniform").pvalue > 0.001


def test_the_camera_blurs_as_scipy_does():
    image = np.random.default_rng(0).uniform(0, 0.7, (32, 32))
    mean = jax.jit(jax.vmap(images.camera, (0, None)))(jax.random.split(KEY, 200), image).mean(0)
    np.testing.assert_allclose(mean, ndimage.gaussian_filter(image / 2, 2.5), atol=2e-3)


def test_fashion_mnist_is_downloaded_once_and_checked(tmp_path, monkeypatch):
    name, content = "train-images-idx3-ubyte.gz", bytes(16) + bytes(range(196)) * 12
    archive = gzip.compress(content)
    (tmp_path / name).write_bytes(archive)
    with pytest.raises(ValueError, match="checksum"):
        tasks.fashion_mnist(tmp_path).pairs(KEY, 1)
    hashes = hashlib.md5(archive).hexdigest(), hashlib.sha256(content).hexdigest()
    monkeypatch.setitem(images.FASHION_FILES, name, hashes)
    monkeypatch.setattr(pooch, "os_cache", lambda _: tmp_path / "cache")
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    handler = partial(http.server.SimpleHTTPRequestHandler, directory=tmp_path)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        monkeypatch.setattr(images, "FASHION_URL", f"http://127.0.0.1:{server.server_port}/")
        threading.Thread(target=server.handle_request, daemon=True).start()
        first = tasks.fashion_mnist().pairs(KEY, 3)
    np.testing.assert_array_equal(tasks.fashion_mnist().pairs(KEY, 3).x, first.x)
    assert (first.theta.shape, first.theta[0, 2, 3]) == ((3, 32, 32), pytest.approx(1 / 255))
    with pytest.raises(ValueError, match="only 3 pictures"):
        tasks.fashion_mnist(tmp_path).pairs(KEY, 4)


def test_crops_of_maps_stay_aligned(tmp_path):
    scene = np.random.default_rng(0).integers(0, 256, (40, 50), np.uint8)
    for kind, image in {
        "satellite": Image.fromarray(scene),
        "map": Image.fromarray(255 - scene).convert("P"),
    }.items():
        (tmp_path / "train" / kind).mkdir(parents=True)
        image.save(tmp_path / "train" / kind / "scene.png")
    data = tasks.map_to_satellite(tmp_path, side=16, shrink=2).pairs(KEY, 20)
    assert data.theta.shape == (20, 8, 8, 3)
    np.testing.assert_allclose(data.theta + data.x, 1, atol=1.01 / 255)
    assert len(np.unique(data.theta, axis=0)) == 20
    with pytest.raises(ValueError, match="at least 256 pixels"):
        tasks.map_to_satellite(tmp_path).pairs(KEY, 1)
    with pytest.raises(ValueError, match="satellite and map"):
        tasks.map_to_satellite(tmp_path).pairs(KEY, 1, test=True)


def save_scene(directory, pixels, suffix):
    for kind in ("satellite", "map"):
        (directory / "train" / kind).mkdir(parents=True)
        Image.fromarray(pixels).save(directory / "train" / kind / f"scene{suffix}")


@pytest.mark.parametrize(("dtype", "suffix"), [("<u2", ".png"), ("<u2", ".tif"), (">u2", ".tif")])
def test_16_bit_images_are_scaled_and_not_saturated(tmp_path, dtype, suffix):
    pixels = np.linspace(0, 65535, 64).reshape(8, 8).astype(dtype)
    save_scene(tmp_path, pixels, suffix)
    theta = tasks.map_to_satellite(tmp_path, side=8).pairs(KEY, 20).theta
    np.testing.assert_allclose(np.sort(theta[0, ..., 2], None), pixels.ravel() / 65535, atol=0.51 / 255)


@pytest.mark.parametrize("dtype", [np.int32, np.float32])
def test_images_of_unknown_range_are_refused(tmp_path, dtype):
    save_scene(tmp_path, np.ones((8, 8), dtype), ".tif")
    with pytest.raises(ValueError, match=r"scene\.tif.*range is unknown"):
        tasks.map_to_satellite(tmp_path, side=8).pairs(KEY, 1)
