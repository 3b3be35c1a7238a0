"""Chats from a JSONL file become packed rows, with labels on the assistant's turns alone.

    python examples/python/chats.py [CHATS.jsonl] [--tokenizer tokenizer.json]

Each line of the file is like {"messages": [{"role": "user", "content": "Hi"}, ...]}. With no file,
it writes some sums. With no tokenizer, a token is a byte.
"""

import argparse
import json
import tempfile
from collections.abc import Callable
from pathlib import Path
from typing import Any

import ringfeed

EPOCHS = 2
ROW = 512
IGNORED = -100  # The label that torch's cross entropy passes over.

Encode = Callable[[str], list[int]]


def apply_template(sample: dict[str, Any], encode: Encode) -> dict[str, list[int]] | None:
    """Runs in the loader's workers. `messages` arrives as Python's lists and dicts."""
    tokens, labels = [], []
    for message in sample["messages"]:
        head, body = encode(f"<|{message['role']}|>\n"), encode(f"{message['content']}<|end|>\n")
        tokens += head + body
        labels += [IGNORED] * len(head)
        labels += body if message["role"] == "assistant" else [IGNORED] * len(body)
    has_answer = any(label != IGNORED for label in labels)
    return {"tokens": tokens, "labels": labels} if has_answer else None


def encoder(path: Path | None) -> Encode:
    if path is None:
        return lambda text: list(text.encode())
    from tokenizers import Tokenizer

    tokenizer = Tokenizer.from_file(str(path))
    return lambda text: tokenizer.encode(text, add_special_tokens=False).ids


def write_sums(path: Path) -> Path:
    with path.open("w") as file:
        for number in range(500):
            messages = []
            for other in range(1 + number % 4):
                messages.append({"role": "user", "content": f"What is {number} + {other}?"})
                messages.append({"role": "assistant", "content": f"It is {number + other}."})
            print(json.dumps({"messages": messages}), file=file)
    return path


def main() -> None:
    parser = argparse.ArgumentParser(description="Packs chats for a language model.")
    parser.add_argument("chats", nargs="?", type=Path)
    parser.add_argument("--tokenizer", type=Path)
    arguments = parser.parse_args()

    with tempfile.TemporaryDirectory() as folder:
        path = arguments.chats or write_sums(Path(folder, "sums.jsonl"))
        encode = encoder(arguments.tokenizer)
        spec = {
            "source": {"kind": "jsonl", "path": str(path), "columns": ["messages"]},
            "shuffle": True,
            "ops": [{"op": "python", "fn": apply_template, "args": {"encode": encode}}],
            # With framework="torch", a transformers model takes these batches as `model(**batch)`.
            "batch": {"size": 8, "key": "tokens", "pack": ROW, "overlong": "split", "format": "hf"},
        }
        with ringfeed.Loader(spec) as loader:
            for epoch in range(EPOCHS):
                tokens = targets = room = 0
                for batch in loader:
                    tokens += batch.step_elements
                    targets += (batch["labels"] != IGNORED).sum()
                    room += batch["input_ids"].size
                share = f"{100 * tokens / room:.1f}% of the rows"
                print(f"epoch {epoch}: {tokens} tokens, {targets} with a label, filling {share}")


if __name__ == "__main__":
    main()
