"""log_mel against transformers' audio_utils and WhisperFeatureExtractor."""

import re
from pathlib import Path

import numpy as np
import pytest
import tomllib
from numpy.testing import assert_allclose

import ringfeed
from harness import npy_spec
from sounds import encode, folder, outcomes, read, sound

DECODE = {"op": "decode_audio"}


def reference(wave, rate=16000, n_mels=80, n_fft=400, hop_length=160):
    from transformers.audio_utils import mel_filter_bank, spectrogram, window_function

    filters = mel_filter_bank(n_fft // 2 + 1, n_mels, 0, rate / 2, rate, "slaney", "slaney")
    window = window_function(n_fft, "hann")
    options = {"power": 2.0, "mel_filters": filters, "log_mel": "log10"}
    return spectrogram(wave, window, n_fft, hop_length, **options).T


def assert_close(found, expected):
    """Rounding in float32 shows only far below a frame's peak."""
    floor = expected.max(axis=-1, keepdims=True) - 8
    assert found.shape == expected.shape
    assert_allclose(np.maximum(found, floor), np.maximum(expected, floor), rtol=0, atol=1e-3)


@pytest.fixture
def spec(tmp_path_factory):
    def spec(files, *ops, size=1):
        source = folder(tmp_path_factory.mktemp("audio"), files)
        return {"source": source, "ops": list(ops), "batch": {"size": size}}

    return spec


@pytest.mark.parametrize(
    "keys", [{}, {"n_mels": 23, "n_fft": 1024, "hop_length": 77}, {"n_mels": 5, "n_fft": 62}]
)
def test_it_matches_transformers_at_each_files_own_rate(loader, spec, keys):
    cases = [(1, 16000), (2, 16000), (150, 8000), (1600, 16000), (9999, 22050), (5000, 1500)]
    files = [encode(sound(len), rate=rate) for len, rate in cases]
    found = outcomes(loader(spec(files, DECODE, {"op": "log_mel", **keys})), "audio")
    for mel, file, (_, rate) in zip(found, files, cases, strict=True):
        assert_close(mel, reference(read(file)[:, 0], rate, **keys))


def test_the_manuals_recipe_gives_whispers_features(loader, spec):
    from transformers import WhisperFeatureExtractor

    page = (Path(__file__).parents[2] / "docs/audio.md").read_text()
    ops = tomllib.loads(re.search(r"## Whisper.*?```toml\n(.*?)```", page, re.DOTALL)[1])["ops"]
    waves = [sound(50_001), sound(479_900), sound(500_000), sound(9000) / 1000, np.zeros(99)]
    files = [encode(wave, "WAV") for wave in waves]
    [batch] = loader(spec(files, *ops, size=len(files)))
    expected = WhisperFeatureExtractor()([read(file)[:, 0] for file in files], sampling_rate=16000)
    found = batch["audio"].swapaxes(1, 2)
    assert_allclose(found, np.stack(expected["input_features"]), rtol=0, atol=1e-4, strict=True)


def test_the_rate_follows_the_waveform_through_other_ops(loader, spec):
    ops = [
        {**DECODE, "sample_rate": 8000},
        {"op": "truncate", "max_length": 2000},
        {"op": "log_mel", "output": "mel", "n_mels": 40},
    ]
    [batch] = loader(spec([encode(sound(9000))], *ops))
    assert_close(batch["mel"][0], reference(np.array(batch["audio"][0]), 8000, 40))
    assert batch["mel"].shape == (1, 13, 40)


def test_arrays_need_the_key(loader, tmp_path):
    waves = np.ascontiguousarray(sound(1000, 9).T)
    spec = npy_spec(tmp_path, {"size": 9}, {"x": waves})
    [batch] = loader({**spec, "ops": [{"op": "log_mel", "sample_rate": 16000}]})
    assert_close(batch["x"], np.stack([reference(wave) for wave in waves]))
    with pytest.raises(ringfeed.SpecError, match=r"ops\[0\].sample_rate: log_mel needs this key"):
        loader({**spec, "ops": [{"op": "log_mel"}]})


def test_what_does_not_fit_is_refused(loader, spec):
    files, mel = [encode(sound(300_000), rate=8000)], {"op": "log_mel", "sample_rate": 16000}
    for decode, words in [({"sample_rate": 8000}, "makes 8000"), ({"mono": False}, "mono = true")]:
        with pytest.raises(ringfeed.SpecError, match=words):
            loader(spec(files, {**DECODE, **decode}, mel))
    [error] = outcomes(loader(spec(files, DECODE, mel)), "audio")
    assert "0000.WAV: its rate is 8000, not 16000" in error
    huge = {"op": "log_mel", "hop_length": 1, "n_mels": 1024}
    [error] = outcomes(loader(spec(files, DECODE, huge)), "audio")
    assert "over the limit of 268435456 values; raise hop_length" in error
