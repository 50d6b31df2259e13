"""sbibm's observations and reference posteriors (Lueckmann et al. 2021, MIT licence), and its judge."""

import bz2
import subprocess
import sys
import zipfile

import numpy as np
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

from benchmarks.records import CACHE

OBSERVATIONS = range(1, 6)  # the other five are kept for a final check


def _read(task: str, number: int, name: str) -> np.ndarray:
    wheel = CACHE / "sbibm-1.1.0-py2.py3-none-any.whl"
    if not wheel.exists():
        download = ["pip", "download", "--no-deps", "--dest", str(CACHE), "sbibm==1.1.0"]
        subprocess.run([sys.executable, "-m", *download], check=True)
    with zipfile.ZipFile(wheel) as archive:
        content = archive.read(f"sbibm/tasks/{task}/files/num_observation_{number}/{name}")
    text = (bz2.decompress(content) if name.endswith(".bz2") else content).decode()
    return np.loadtxt(text.splitlines(), delimiter=",", skiprows=1, dtype=np.float32)


def observations(task: str) -> np.ndarray:
    return np.stack([_read(task, number, "observation.csv") for number in OBSERVATIONS])


def references(task: str) -> np.ndarray:
    return np.stack([_read(task, number, "reference_posterior_samples.csv.bz2") for number in OBSERVATIONS])


def judge(reference: np.ndarray, draws: np.ndarray, seed: int = 0) -> float:
    """The accuracy of scikit-learn's classifier on a held-out fifth of the draws."""
    pooled = (np.concatenate([reference, draws]) - reference.mean(0)) / reference.std(0)
    labels = np.repeat([0, 1], [len(reference), len(draws)])
    train, test, train_labels, test_labels = train_test_split(
        pooled, labels, test_size=0.2, random_state=seed
    )
    width = 10 * reference.shape[1]
    classifier = MLPClassifier(
        (width, width), early_stopping=True, n_iter_no_change=50, max_iter=1000, random_state=seed
    )
    return float(classifier.fit(train, train_labels).score(test, test_labels))
