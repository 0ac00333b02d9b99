"""Seeded inputs for the benchmark models. Every maker takes (random generator, batch size) and its own options."""

import functools

import numpy as np

Feed = dict[str, np.ndarray]

FEATURES = 30
TRAINING_ROWS = 20_000


def ragged_lengths(rng: np.random.Generator, count: int) -> np.ndarray:
    """Token counts that resemble short real texts."""
    return np.clip(rng.lognormal(3.4, 0.7, count), 4, 256).astype(np.int64)


def text(
    rng: np.random.Generator,
    batch: int,
    *,
    length: int = 128,
    ragged: bool = False,
    vocabulary: int = 30_522,
    token_types: bool = False,
) -> Feed:
    """Token ids and their mask. Ragged rows are padded on the right to the longest, whatever `length` says."""
    lengths = ragged_lengths(rng, batch) if ragged else np.full(batch, length)
    mask = (np.arange(lengths.max()) < lengths[:, None]).astype(np.int64)
    feed = {"input_ids": rng.integers(3, vocabulary, mask.shape) * mask, "attention_mask": mask}
    return feed | {"token_type_ids": np.zeros_like(mask)} if token_types else feed


def images(rng: np.random.Generator, batch: int, *, side: int = 224) -> Feed:
    return {"pixel_values": rng.standard_normal((batch, 3, side, side), np.float32)}


def spectrograms(rng: np.random.Generator, batch: int) -> Feed:
    """Thirty seconds in 80 mel bands, the only length that Whisper takes."""
    return {"input_features": rng.uniform(-1, 1, (batch, 80, 3000)).astype(np.float32)}


def waveforms(rng: np.random.Generator, batch: int, *, length: int = 48_000) -> Feed:
    return {"input_values": rng.standard_normal((batch, length), np.float32)}


def sequences(rng: np.random.Generator, batch: int, *, length: int = 128) -> Feed:
    return {"x": rng.standard_normal((batch, length, 128), np.float32)}


@functools.cache
def training_table() -> tuple[np.ndarray, np.ndarray]:
    """The rows and labels that the classical models are fitted on."""
    from sklearn.datasets import make_classification

    features, labels = make_classification(TRAINING_ROWS, FEATURES, n_informative=20, random_state=0)
    return features.astype(np.float32), labels


def rows(rng: np.random.Generator, batch: int) -> Feed:
    """Jittered training rows, which take realistic paths through the trees."""
    features, _ = training_table()
    jitter = 0.1 * rng.standard_normal((batch, FEATURES), np.float32)
    return {"X": features[rng.integers(TRAINING_ROWS, size=batch)] + jitter}
