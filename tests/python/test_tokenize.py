"""The keys of `tokenize`, its fields, and what it refuses."""

import json
import os
import shutil
import signal
from pathlib import Path

import numpy as np
import pytest
from tokenizers import Tokenizer, models, pre_tokenizers, processors

import ringfeed
from tokenizing import rows, text_spec, tokenized
from vocabularies import BERT, GPT2, published, trained

TEXTS = ["the cat sat on the mat", "", "a dog", "naïve 中文 <|endoftext|> cat", "the cat " * 200]


@pytest.fixture
def path(tmp_path):
    return trained(tmp_path)


def expected(path, texts=TEXTS, max_length=None, **options):
    tokenizer = Tokenizer.from_file(str(path))
    if max_length:
        tokenizer.enable_truncation(max_length)
    return [tokenizer.encode(text, **options).ids for text in texts]


def edit(path, change):
    tokenizer = Tokenizer.from_file(path)
    change(tokenizer)
    tokenizer.save(path)


def put_between_specials(tokenizer):
    tokenizer.add_special_tokens(["<a>", "<b>"])
    specials = [(name, tokenizer.token_to_id(name)) for name in ["<a>", "<b>"]]
    tokenizer.post_processor = processors.TemplateProcessing("<a> <b> $A <b>", None, specials)


def spec_for(path, texts=TEXTS, extension="txt", **keys):
    op = {"op": "tokenize", "tokenizer": str(path), **keys}
    return text_spec(Path(path).parent, texts, [op], extension)


def test_tokens_take_the_place_of_the_text(loader, path):
    [batch] = loader(spec_for(path))
    assert list(batch) == ["tokens"]
    assert batch["tokens"].dtype == np.int32
    assert rows([batch]) == expected(path)


@pytest.mark.parametrize("output", ["tokens", "input_ids"])
def test_output_keeps_the_text(loader, path, output):
    [batch] = loader(spec_for(path, output=output))
    assert list(batch) == ["txt", output]
    assert (batch["txt"], rows([batch], output)) == (TEXTS, expected(path))


def test_two_tokenizers_in_one_stream(loader, tmp_path, path):
    (tmp_path / "other").mkdir()
    other = trained(tmp_path / "other", ["tat tat he he"])
    first = {"op": "tokenize", "tokenizer": path, "output": "tokens"}
    second = {"op": "tokenize", "tokenizer": other}
    [batch] = loader(text_spec(tmp_path, TEXTS, [first, {**second, "output": "labels"}]))
    assert rows([batch]) == expected(path) != expected(other) == rows([batch], "labels")
    with pytest.raises(ringfeed.SpecError, match=r'ops\[1\].*"tokens" already.*output'):
        loader(text_spec(tmp_path, TEXTS, [first, second]))


@pytest.mark.parametrize("specials", [True, False])
@pytest.mark.parametrize("max_length", [None, 4, 77])
def test_truncation_keeps_the_special_tokens(loader, tmp_path, path, specials, max_length):
    edit(path, put_between_specials)
    keys = {"add_special_tokens": specials, "max_length": max_length}
    assert tokenized(loader, tmp_path, TEXTS, tokenizer=path, **keys) == expected(path, **keys)


@pytest.mark.parametrize(("model", "eos"), [(GPT2, 50256), (BERT, 102)])
def test_published_tokenizers_with_every_key(loader, tmp_path, model, eos):
    path = published(model)
    found = tokenized(loader, tmp_path, TEXTS, tokenizer=path, max_length=7, eos=True)
    assert found == [[*ids, eos] for ids in expected(path, max_length=6)]


@pytest.mark.parametrize(
    ("eos", "end"), [("<|endoftext|>", [0]), (True, [0]), (5, [5]), ("!", [1]), (False, [])]
)
def test_eos_counts_toward_max_length(loader, tmp_path, path, eos, end):
    edit(path, put_between_specials)
    found = tokenized(loader, tmp_path, TEXTS, tokenizer=path, max_length=8, eos=eos)
    assert found == [ids + end for ids in expected(path, max_length=8 - len(end))]


def test_only_the_side_of_a_saved_truncation_counts(loader, tmp_path, path):
    whole = expected(path)
    edit(path, lambda tokenizer: tokenizer.enable_padding(length=9))
    edit(path, lambda tokenizer: tokenizer.enable_truncation(3, direction="left"))
    assert tokenized(loader, tmp_path, TEXTS, tokenizer=path) == whole
    found = tokenized(loader, tmp_path, TEXTS, tokenizer=path, max_length=5)
    assert found == [ids[-5:] for ids in whole]


def test_dropout_is_off(loader, tmp_path, path):
    whole = expected(path)
    edit(path, lambda tokenizer: setattr(tokenizer.model, "dropout", 0.9))
    assert tokenized(loader, tmp_path, TEXTS, tokenizer=path) == whole != expected(path)


def test_a_folder_and_a_byte_order_mark(loader, tmp_path, path):
    whole = expected(path)
    Path(path).write_bytes(b"\xef\xbb\xbf" + Path(path).read_bytes())
    assert tokenized(loader, tmp_path, TEXTS, tokenizer=str(tmp_path)) == whole


def test_bytes_are_read_as_utf8(loader, path):
    files = [text.encode() for text in TEXTS] + [TEXTS[0].encode("utf-8-sig")]
    found = rows(loader(spec_for(path, files, "md", field="md")))
    assert found == expected(path, [*TEXTS, TEXTS[0]])


@pytest.mark.parametrize(
    ("bad", "keys", "message"),
    [
        (b"caf\xe9", {}, "not UTF-8.*byte 3"),
        ("cat".encode("utf-16"), {}, "UTF-16"),
        (b"a" * 1001, {"max_bytes": "1kB"}, "1001 bytes.*1000.*max_bytes"),
        (b"a" * (16 << 20) + b"a", {}, "16777216.*max_bytes"),
    ],
    ids=["latin-1", "utf-16", "a limit", "the default limit"],
)
def test_a_bad_text_is_named_or_skipped(loader, path, bad, keys, message):
    spec = spec_for(path, [b"cat", bad, b"a" * 1000], "md", **keys)
    with pytest.raises(ringfeed.SampleError, match=f"cannot tokenize .*000001.*{message}"):
        list(loader(spec))
    assert rows(loader({**spec, "on_error": "skip"})) == expected(path, ["cat", "a" * 1000])


@pytest.mark.parametrize(("text", "message"), [("a c", r"Missing \[UNK\]"), ("a b", "int32")])
def test_what_the_model_cannot_encode_is_an_error(loader, tmp_path, text, message):
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="absent"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    path = tmp_path / "tokenizer.json"
    path.write_text(tokenizer.to_str().replace('"b":1', f'"b":{2**31}'))
    with pytest.raises(ringfeed.SampleError, match=f"000001.*{message}"):
        list(loader(spec_for(path, ["a", text])))


@pytest.mark.parametrize(
    ("keys", "message"),
    [
        ({"eos": "</s>"}, r'eos: .*no token "</s>"; its special tokens are "<\|endoftext\|>"'),
        ({"eos": 9999}, "eos: .*no token with the id 9999"),
        ({"eos": True}, r'eos: .*name it.*"<\|endoftext\|>", "<\|im_end\|>"'),
        ({"eos": [0]}, "eos: expected a token's text"),
        ({"max_length": 4, "eos": 0}, "max_length: 4 leaves no room.* take 4"),
        ({"max_len": 4}, 'the nearest is "max_length"'),
        ({"tokenizer": None}, "tokenizer: this key is required"),
        ({"tokenizer": "openai-community/gpt2"}, "openai-community/gpt2.*hf download"),
    ],
)
def test_wrong_keys_are_refused(loader, path, keys, message):
    edit(path, put_between_specials)
    edit(path, lambda tokenizer: tokenizer.add_special_tokens(["<|im_end|>"]))
    with pytest.raises(ringfeed.SpecError, match=message):
        loader(spec_for(path, **keys))


def bpe(vocab, merges):
    return json.dumps({"model": {"type": "BPE", "vocab": vocab, "merges": merges}}).encode()


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (b"", "it is empty"),
        (b"[PAD]\n[UNK]\nthe\n", "like a vocab.txt.*save_pretrained"),
        (b"\n\x0e\n\x05<unk>\x15\x00\x00\x80\xbf\x18\x02", "tokenizer.model.*save_pretrained"),
        (b"version https://git-lfs.github.com/spec/v1\noid sha256:0\nsize 9\n", "git lfs pull"),
        (b'{"the": 0, "model": 1}', "like a vocab.json"),
        (b'{"model": {"vocab": {"a', "cut short"),
        (b'{"model": {,}}', "not valid JSON.*line 1"),
        ('{"model": {}}'.encode("utf-16"), "UTF-16"),
        (bpe({"a": 0}, ["a b"]), "library refuses it.*`b`"),
        (bpe({"a": 0}, ["a a"]), "damaged"),
    ],
)
def test_a_file_that_is_no_tokenizer_is_named(loader, tmp_path, content, message):
    (tmp_path / "given").write_bytes(content)
    with pytest.raises(ringfeed.SpecError, match=rf"ops\[0\].tokenizer: .*given.*{message}"):
        loader(spec_for(tmp_path / "given"))


def test_a_folder_without_a_tokenizer_is_named(loader, tmp_path):
    with pytest.raises(ringfeed.SpecError, match=f"{tmp_path}.*tokenizer.json"):
        tokenized(loader, tmp_path, TEXTS, tokenizer=str(tmp_path))


def test_lengths_follow_the_tokenizers_content(loader, tmp_path, path):
    texts = [f"the cat {'sat ' * (n % 9)}{n}" for n in range(100)]
    spec = {**spec_for(path, texts), "batch": {"max_elements": 64}}

    def check():
        with loader(spec) as batches:
            steps, state = len(batches), batches.state_dict()
            found = [rows([batch]) for batch in batches]
        assert len(found) == steps
        assert sorted(row for step in found for row in step) == sorted(expected(path, texts))
        return state

    state = check()
    (tmp_path / "moved").mkdir()
    moved = {"op": "tokenize", "tokenizer": shutil.copy(path, tmp_path / "moved")}
    loader({**spec, "ops": [moved]}).load_state_dict(state)

    trained(tmp_path, ["another text"])
    check()
    with pytest.raises(ringfeed.Error, match="other data"):
        loader(spec).load_state_dict(state)


def test_a_new_worker_refuses_a_file_that_has_changed(serve, tmp_path, path):
    daemon = serve("--workers", 1)
    spec = {**spec_for(path, TEXTS[:1] * 500), "batch": {"size": 1}, "prefetch": 2}
    first = expected(path, TEXTS[:1])
    with daemon.loader(spec) as batches:
        found = rows([next(steps := iter(batches))])
        trained(tmp_path, ["another text"])
        os.kill(daemon.worker_pids(1)[0], signal.SIGKILL)
        with pytest.raises(ringfeed.Error, match="tokenizer's file was changed"):
            found.extend(rows([batch])[0] for batch in steps)
    assert found == first * len(found)


def test_between_python_ops_in_forked_workers(loader, tmp_path, path):
    ops = [
        {"op": "python", "fn": lambda sample: {"text": sample["txt"] + " dog"}, "workers": 2},
        {"op": "tokenize", "tokenizer": path},
        {"op": "python", "fn": lambda sample: {"tokens": sample["tokens"][::-1]}},
    ]
    found = rows(loader(text_spec(tmp_path, TEXTS, ops)))
    assert found == [ids[::-1] for ids in expected(path, [text + " dog" for text in TEXTS])]
