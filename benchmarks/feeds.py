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


def _state(rng: np.random.Generator, side: str, layers: int, shape: tuple[int, ...]) -> Feed:
    names = (f"past_key_values.{layer}.{side}.{part}" for layer in range(layers) for part in ("key", "value"))
    return {name: rng.standard_normal(shape, np.float32) for name in names}


def gpt2_step(rng: np.random.Generator, batch: int, *, length: int = 1, past: int = 0) -> Feed:
    """`length` new tokens after `past` earlier ones."""
    return {
        "input_ids": rng.integers(50_257, size=(batch, length)),
        "attention_mask": np.ones((batch, past + length), np.int64),
        "position_ids": np.tile(np.arange(past, past + length), (batch, 1)),
    } | _state(rng, "decoder", 6, (batch, 12, past, 64))


def _decoder_step(
    rng: np.random.Generator, batch: int, length: int, past: int, source: int, layers: int, heads: int
) -> Feed:
    feed = {
        "input_ids": rng.integers(3, 30_000, (batch, length)),
        "encoder_hidden_states": 0.2 * rng.standard_normal((batch, source, heads * 64), np.float32),
    }
    for side, count in {"decoder": past, "encoder": source}.items() if past else ():
        feed |= _state(rng, side, layers, (batch, heads, count, 64))
    return feed


def t5_step(rng: np.random.Generator, batch: int, *, length: int = 1, past: int = 0, source: int = 64) -> Feed:
    mask = np.ones((batch, source), np.int64)
    return _decoder_step(rng, batch, length, past, source, layers=6, heads=8) | {"encoder_attention_mask": mask}


def whisper_step(rng: np.random.Generator, batch: int, *, length: int = 1, past: int = 0) -> Feed:
    return _decoder_step(rng, batch, length, past, 1500, layers=4, heads=6)


def scenes(rng: np.random.Generator, batch: int, *, height: int = 480, width: int = 640) -> Feed:
    return {"pixel_values": rng.standard_normal((batch, 3, height, width), np.float32)}


def phonemes(rng: np.random.Generator, batch: int, *, length: int = 64) -> Feed:
    """For a Piper voice, with both noise scales at zero so that the audio is repeatable."""
    return {
        "input": rng.integers(3, 130, (batch, length)),
        "input_lengths": np.full(batch, length),
        "scales": np.array([0, 1, 0], np.float32),
    }
