"""`tokenize` gives the ids that the tokenizers library gives, whatever the pipeline and text."""

import json
import random

import pytest
from tokenizers import AddedToken, Regex, Tokenizer, models, trainers
from tokenizers import normalizers as n
from tokenizers import pre_tokenizers as p

from tokenizing import tokenized
from vocabularies import BERT, GPT2, published

# fmt: off
FRAGMENTS = [
    ["the", "The", "THE", "a", "I", "cat", "camelCase", "HTTPServer", "x", "internationalisation"],
    [" "],
    [" ", "  ", "   ", " " * 17, "\n", "\n\n", "\r\n", "\r", "\t", " \n ", "\x0b", "\x0c", "\x85",
     "\xa0", "\u2003", "\u2028", "\u3000", "\u1680"],
    ["'s", "'t", "'re", "'ve", "'m", "'ll", "'d", "'S", "'LL", "'rE", "'\u017f", "'", "''", "'l",
     "'r", "\u2019s"],
    [*"!\"#$%&()*+,-./:;<=>?@[\\]^_`{|}~", "...", "/\n/", "\u2014", "\u201c", "\xbf", "\u3002"],
    ["0", "7", "42", "123", "1234567", "3.14", "\xb2", "\xbd", "\u0663", "\u2167", "\uff11"],
    # Marks, and letters that change with case or form.
    ["\xe9", "e\u0301", "\u0301", "\u0316\u0301", "\u0344", "\U0001d165", "\u0903", "\u0130",
     "\u03a3", "\xdf", "\u01c5", "\u02b0", "\ufb01", "\u212a", "\u2122", "\xa8", "\u0338", "\xc9"],
    ["\u4e2d\u6587", "\uf900", "\u3042", "\uff76\uff9e", "\ud55c", "\u1112\u1161\u11ab",
     "\u0421\u043b\u043e\u0432\u043e", "\u0645\u0631\u062d\u0628\u0627", "\u0600", "\u0d4e",
     "\u0928\u092e\u0938\u094d\u0924\u0947", "\U0001f469\u200d\U0001f4bb", "\U0001f1e9\U0001f1ea"],
    # What normalizers remove, and what stands for a space.
    ["\x00", "\x01", "\x1c", "\x7f", "\xad", "\u200b", "\u200d", "\u180e", "\ufeff", "\ufffd",
     "\ue000", "\U0010ffff", "\u2581", "\u2581\u2581", "\u0120"],
    ["<|endoftext|>", "<|endoftext", "<|im_start|>", "<s>", "</s>", "<s", "<mask>", "[MASK]",
     "[mask]", "[SEP]", "<extra_id_1>", "<extra_id_10>", "<both>", "<right>", "New York"],
]
# fmt: on


def nasty_texts(count, seed):
    rng = random.Random(seed)

    def text():
        # Few kinds in a text, so that every pair of them meets often.
        kinds = rng.sample(FRAGMENTS, rng.randint(2, 5))
        return "".join(rng.choice(rng.choice(kinds)) for _ in range(rng.choice([1, 3, 20, 60])))

    return ["", " ", "\n", "\x00", *(text() for _ in range(count))]


TEXTS = nasty_texts(400, seed=0)


def assert_equal_ids(loader, folder, path, texts):
    reference = Tokenizer.from_file(str(path))
    found = tokenized(loader, folder, texts, tokenizer=str(path))
    for text, ids, expected in zip(texts, found, reference.encode_batch_fast(texts), strict=True):
        assert ids == expected.ids, ascii(text[:500])


@pytest.mark.parametrize(
    "model",
    [
        GPT2,
        BERT,
        "google-bert/bert-base-cased",
        "FacebookAI/roberta-base",
        "google-t5/t5-small",
        "HuggingFaceTB/SmolLM2-135M-Instruct",
    ],
)
def test_published_tokenizers(loader, tmp_path, model):
    rng = random.Random(1)
    characters = [chr(code) for code in [*range(0xD800), *range(0xE000, 0x20000)]]
    scattered = ["".join(rng.choices(characters, k=3)) + "a 1." for _ in range(3000)]
    texts = [*nasty_texts(1000, seed=1), "".join(scattered), json.__doc__, random.__doc__]
    assert_equal_ids(loader, tmp_path, published(model), texts)


CONTRACTIONS = r"(?i:'s|'t|'re|'ve|'m|'ll|'d)"
GPT_2 = r"'s|'t|'re|'ve|'m|'ll|'d| ?\p{L}+| ?\p{N}+| ?[^\s\p{L}\p{N}]+|\s+(?!\S)|\s+"
LLAMA_3 = (
    CONTRACTIONS + r"|[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n]*"
    r"|\s*[\r\n]+|\s+(?!\S)|\s+"
)
QWEN_2 = LLAMA_3.replace("{1,3}", "")
QWEN_3_5 = QWEN_2.replace(r"?\p{L}+", r"?[\p{L}\p{M}]+").replace(r"\s\p{L}", r"\s\p{L}\p{M}")
LEAD, UPPER = r"[^\r\n\p{L}\p{N}]?", r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]"
LOWER = r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"
GPT_4O = (
    f"{LEAD}{UPPER}*{LOWER}+{CONTRACTIONS}?|{LEAD}{UPPER}+{LOWER}*{CONTRACTIONS}?"
    r"|\p{N}{1,3}| ?[^\s\p{L}\p{N}]+[\r\n/]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
MISTRAL = GPT_4O.replace(CONTRACTIONS + "?", "").replace("{1,3}", "")

BYTES = p.ByteLevel(add_prefix_space=False, use_regex=False)
BYTE_LEVEL = p.ByteLevel(add_prefix_space=False)


def split(pattern):
    return p.Split(Regex(pattern), "isolated")


PIPELINES = {
    "nothing": ([], []),
    "gpt-2": ([], [BYTE_LEVEL]),
    "prefix space": ([], [p.ByteLevel()]),
    "prefix space alone": ([], [p.ByteLevel(use_regex=False)]),
    "gpt-2 as a split": ([], [split(GPT_2), p.ByteLevel(use_regex=False)]),
    "gpt-neox": ([n.NFC()], [BYTE_LEVEL]),
    "llama 3": ([], [split(LLAMA_3), BYTES]),
    "gpt-4": ([], [p.Split(Regex(LLAMA_3), "removed", invert=True), BYTES]),
    "qwen 2": ([n.NFC()], [split(QWEN_2), BYTES]),
    "qwen 3.5": ([], [split(QWEN_3_5), BYTES]),
    "gpt-4o": ([], [split(GPT_4O), BYTES]),
    "mistral": ([], [split(MISTRAL), BYTES]),
    "known pattern, merged": ([], [p.Split(Regex(LLAMA_3), "contiguous")]),
    "each digit": ([], [p.Digits(individual_digits=True), BYTE_LEVEL]),
    "digits": ([], [p.Digits(), p.ByteLevel()]),
    "other patterns": ([], [split(r"\p{N}{1,3}"), split(r"\s?\p{L}+"), BYTES]),
    "line ends": ([n.Replace(Regex("^a|x$"), "_")], [split(r"\s+$|^\p{N}")]),
    "falcon": ([], [p.Punctuation("contiguous"), BYTE_LEVEL, p.Digits()]),
    "bert": ([n.BertNormalizer()], [p.BertPreTokenizer()]),
    "bert cased": ([n.BertNormalizer(lowercase=False)], [p.BertPreTokenizer()]),
    "bert unclean": ([n.BertNormalizer(clean_text=False)], [p.BertPreTokenizer(), p.Digits()]),
    "whitespace": ([n.NFD(), n.Lowercase(), n.StripAccents()], [p.Whitespace()]),
    "whitespace split": ([n.Nmt(), n.NFKC()], [p.WhitespaceSplit(), p.Metaspace()]),
    "metaspace": ([n.NFKD(), n.Replace(Regex(" {2,}"), " "), n.Strip()], [p.Metaspace()]),
    "metaspace first": ([], [p.Metaspace(prepend_scheme="first")]),
    "metaspace never": ([n.Strip(left=False)], [p.Metaspace("_", prepend_scheme="never")]),
    "first, normalized": ([n.BertNormalizer()], [p.Metaspace(prepend_scheme="first")]),
    "first, split": ([], [p.Digits(), p.Metaspace(prepend_scheme="first")]),
    "replacements": ([n.Replace("''", ""), n.Prepend("> "), n.Replace("\n", " ")], [BYTE_LEVEL]),
    "bytes as a normalizer": ([n.ByteLevel()], [p.Digits()]),
}

ADDED = [
    AddedToken("<|endoftext|>", normalized=False),
    AddedToken("<s", normalized=False),
    AddedToken("<s>", normalized=True),
    AddedToken("</s>", normalized=True),
    AddedToken("<extra_id_1", normalized=False),
    AddedToken("<extra_id_10>", normalized=False),
    AddedToken("<mask>", lstrip=True, normalized=False),
    AddedToken("<right>", rstrip=True, normalized=False),
    AddedToken("<both>", lstrip=True, rstrip=True, normalized=True),
    AddedToken("[MASK]", normalized=True),
    AddedToken("New York", normalized=True),
    AddedToken("cat", single_word=True, normalized=True),
    AddedToken("7", single_word=True, normalized=False),
    AddedToken("\t", normalized=False),
]


def assemble(model, normalizers, pre_tokenizers):
    tokenizer = Tokenizer(model)
    if normalizers:
        tokenizer.normalizer = n.Sequence(normalizers)
    if pre_tokenizers:
        tokenizer.pre_tokenizer = p.Sequence(pre_tokenizers)
    return tokenizer


@pytest.mark.parametrize("name", PIPELINES)
def test_every_piece_is_the_librarys(loader, tmp_path, name):
    # Each of the library's pieces gets an id of its own, so any other cut or character shows.
    tokenizer = assemble(models.WordLevel(unk_token="?unknown?"), *PIPELINES[name])
    tokenizer.add_tokens(ADDED)
    trainer = trainers.WordLevelTrainer(
        vocab_size=10**6, special_tokens=["?unknown?"], show_progress=False
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    tokenizer.save(str(tmp_path / "tokenizer.json"))
    assert_equal_ids(loader, tmp_path, tmp_path / "tokenizer.json", TEXTS)


@pytest.mark.parametrize("trained_by_word", [True, False])
@pytest.mark.parametrize(
    ("pipeline", "options"),
    [
        (([n.Prepend("▁"), n.Replace(" ", "▁")], []), {"unk_token": "<unk>", "fuse_unk": True}),
        (([], [p.Metaspace(prepend_scheme="first", split=False)]), {}),
        (([], [p.Metaspace(split=False)]), {"end_of_word_suffix": "</w>"}),
    ],
    ids=["llama 2", "no unknown token", "suffix"],
)
def test_a_bpe_over_whole_texts(loader, tmp_path, pipeline, options, trained_by_word):
    tokenizer = assemble(models.BPE(**options), [], [p.Metaspace(split=trained_by_word)])
    suffix = {key: value for key, value in options.items() if key == "end_of_word_suffix"}
    trainer = trainers.BpeTrainer(
        vocab_size=600, limit_alphabet=90, special_tokens=["<unk>"], show_progress=False, **suffix
    )
    tokenizer.train_from_iterator(TEXTS, trainer)
    assemble(tokenizer.model, *pipeline).save(str(tmp_path / "tokenizer.json"))
    assert_equal_ids(loader, tmp_path, tmp_path / "tokenizer.json", TEXTS)


@pytest.mark.parametrize("name", ["gpt-2", "llama 3", "gpt-4o", "bert"])
def test_texts_and_words_of_a_megabyte(loader, tmp_path, name):
    # In quadratic time, these would never end. The spaces are too many for the Rust library's own
    # engine for patterns.
    size = 1 << 20
    texts = [
        "a" * size + " " * size + "b",
        "A" * 20_000 + " \n" * 20_000 + "\t" * 2000 + "<" * 2000,
    ]
    tokenizer = assemble(models.WordLevel(unk_token="?"), *PIPELINES[name])
    tokenizer.add_tokens([AddedToken("\t", rstrip=True, normalized=False), "<<s>"])
    vocabulary = {"?": 0, "a" * size: 1, "Ġ" * (size - 1): 2, "Ġb": 3, "b": 4}
    tokenizer.model = models.WordLevel(vocabulary, unk_token="?")
    path = tmp_path / "tokenizer.json"
    tokenizer.save(str(path))
    long, mixed = tokenized(loader, tmp_path, texts, tokenizer=str(path))
    assert long == ([1, 4] if name == "bert" else [1, 2, 3])
    assert mixed == Tokenizer.from_file(str(path)).encode(texts[1]).ids
