"""A speech manifest, batched by seconds: recordings become log-mel frames beside their text.

    python examples/python/speech.py [MANIFEST.jsonl]

Each line of the manifest is like {"audio_filepath": "clips/1.wav", "duration": 3.2, "text": "..."},
with the path relative to the manifest. Without one, it makes a small set of hummed words.
"""

import json
import sys
import tempfile
import wave
from pathlib import Path

import numpy as np

import ringfeed

BATCH_SECONDS = 40
FRAMES_PER_SECOND = 100
EPOCHS = 2

CLIPS = 120
PITCHES = {"do": 262, "re": 294, "mi": 330, "fa": 349, "so": 392}
WORD_SECONDS = 0.25


def save_clips(folder: Path) -> Path:
    random = np.random.default_rng(0)
    manifest = folder / "train.jsonl"
    with manifest.open("w") as lines:
        for number in range(CLIPS):
            words = random.choice(list(PITCHES), random.integers(2, 24))
            rate = int(random.choice([8000, 16000, 24000]))
            time = np.arange(int(WORD_SECONDS * rate)) / rate
            hum = np.concatenate([np.sin(2 * np.pi * PITCHES[word] * time) for word in words])
            with wave.open(str(folder / f"{number}.wav"), "wb") as clip:
                clip.setparams((1, 2, rate, len(hum), "NONE", ""))
                clip.writeframes((hum * 10_000).astype("<i2").tobytes())
            line = {
                "audio_filepath": f"{number}.wav",
                "duration": len(hum) / rate,
                "text": " ".join(words),
            }
            print(json.dumps(line), file=lines)
    return manifest


def run(manifest: Path) -> None:
    spec = {
        "source": {
            "kind": "jsonl",
            "path": str(manifest),
            "columns": ["audio_filepath", "duration", "text"],
        },
        "shuffle": True,
        "ops": [
            {"op": "load_file", "field": "audio_filepath", "output": "audio"},
            {"op": "decode_audio", "sample_rate": 16000},
            {"op": "log_mel"},
        ],
        # Batches are planned from the manifest's column, so nothing is decoded beforehand.
        "batch": {"length_field": "duration", "max_elements": BATCH_SECONDS},
    }
    with ringfeed.Loader(spec) as loader:
        for epoch in range(EPOCHS):
            clips = frames = padded = largest = 0
            for batch in loader:
                # A model would take these frames, their lengths, and the strings in batch["text"].
                rows, longest, _ = batch["audio"].shape
                clips += batch.count
                frames += int(batch.lengths("audio").sum())
                padded += rows * longest
                largest = max(largest, rows * (longest - 1))
            print(
                f"epoch {epoch}: {clips} clips in {len(loader)} batches of up to "
                f"{largest / FRAMES_PER_SECOND:.1f} s, with {frames} frames "
                f"and {1 - frames / padded:.0%} padding"
            )


def main() -> None:
    with tempfile.TemporaryDirectory() as folder:
        run(Path(sys.argv[1]) if len(sys.argv) > 1 else save_clips(Path(folder)))


if __name__ == "__main__":
    main()
