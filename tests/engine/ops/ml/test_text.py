import sys

import numpy as np
import pytest
from onnx import helper

from tests.engine.ops.ml.support import assert_matches_peer, load, one_node, run, strings
from trunkline.errors import InvalidGraph

TEXTS = strings(
    [
        "The cat, the  hat",
        "",
        " İstanbul ΟΔΟΣ Straße ",
        "a\tb\nc\u00a0d",
        "naïve 日本語 😀x ٣4",
        "a,,b;c,",
        "the",
        "   ",
    ]
)


def standard(op, *inputs, outputs=1, **attrs):
    return one_node(op, inputs, outputs, domain="", **attrs)


def contrib(op, x, **attrs):
    return one_node(op, [x], domain="com.microsoft", **attrs)


@pytest.mark.parametrize("locale", ["C.UTF-8", "C"])
@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
@pytest.mark.parametrize(
    "stop", [{}, {"stopwords": ["THE"]}, {"stopwords": ["THE", ""], "is_case_sensitive": 1}], ids=str
)
def test_normalizer(locale, action, stop):
    assert_matches_peer(standard("StringNormalizer", TEXTS, case_change_action=action, locale=locale, **stop), TEXTS)


@pytest.mark.skipif(sys.platform != "linux", reason="the oracle is glibc's case table")
@pytest.mark.parametrize("action", ["LOWER", "UPPER"])
def test_case_changes_across_the_alphabets(action):
    x = strings([chr(code) for code in (*range(32, 0x590), *range(0x1E00, 0x2000), *range(0xFB00, 0xFB07))])
    assert_matches_peer(standard("StringNormalizer", x, case_change_action=action, locale="C.UTF-8"), x)


def test_normalizer_needs_no_system_locale():
    x = strings([["ÉCOLE I", "A"]])
    for locale, expected in ({}, "école i"), ({"locale": "fr_FR.UTF-8"}, "école i"), ({"locale": "tr_TR"}, "école ı"):
        model = standard("StringNormalizer", x, case_change_action="LOWER", stopwords=["a"], **locale)
        assert run(load(model), x)[0].tolist() == [[expected]]


@pytest.mark.parametrize("delimiter", [{}, {"delimiter": ","}, {"delimiter": "日本"}, {"delimiter": " "}], ids=str)
@pytest.mark.parametrize("limit", [{}, {"maxsplit": 0}, {"maxsplit": 1}, {"maxsplit": 2}], ids=str)
def test_split(delimiter, limit):
    x = TEXTS.reshape(4, 2)
    assert_matches_peer(standard("StringSplit", x, outputs=2, **delimiter, **limit), x)


def test_concat_broadcasts():
    x, y = TEXTS.reshape(8, 1), TEXTS[2:5]
    assert_matches_peer(standard("StringConcat", x, y), x, y)


@pytest.mark.parametrize("pattern", [r"[\w\s,]*", r".*\pL\d", r"(?i).*οδος.*", r"[[:alpha:]]+", r"(?s)a.*d", ""])
def test_full_match(pattern):
    assert_matches_peer(standard("RegexFullMatch", TEXTS, pattern=pattern), TEXTS)


def test_a_pattern_that_re2_refuses_is_refused_at_load():
    with pytest.raises(InvalidGraph, match="not valid"):
        load(standard("RegexFullMatch", TEXTS, pattern=r"(a)\1"))


@pytest.mark.parametrize(
    "attrs",
    [
        *({"tokenexp": p} for p in ("[a-zA-Z0-9_]+", "[^ ]+", ".", r"\b\w\w+\b", r"\pL+", "a|at|(th)e", r"\S*", "^.")),
        {"tokenexp": r"\pL+", "mincharnum": 4},
        {"tokenexp": "[a-z]+", "mark": 1},
        {"tokenexp": "Q", "mark": 1},
        {"separators": [""], "mark": 1},
        {"separators": [" ", ",+", "本"]},
        {"separators": [r"\s", ";"], "mincharnum": 3},
    ],
    ids=str,
)
def test_tokenizer(attrs):
    assert_matches_peer(contrib("Tokenizer", TEXTS, **{"mark": 0, "mincharnum": 1, "pad_value": "#"} | attrs), TEXTS)


@pytest.mark.parametrize(
    "x", [TEXTS, *(np.arange(-3, 3).astype(t).reshape(3, 2) for t in ("i4", "u4", "i8", "f4", "f8"))]
)
@pytest.mark.parametrize("positive", [0, 1])
def test_murmur_hash(x, positive):
    assert_matches_peer(contrib("MurmurHash3", x, positive=positive, seed=-5), x)


@pytest.mark.parametrize("mode", ["TF", "IDF", "TFIDF"])
@pytest.mark.parametrize(("least", "most", "skips"), [(1, 1, 0), (1, 3, 2), (2, 2, 9), (3, 3, 0), (1, 3, 0)])
@pytest.mark.parametrize("shape", [(6, 11), (30,), (2, 1), (90, 5), (400, 1), (300,)])
def test_ngram_counts(mode, least, most, skips, shape):
    x = np.random.default_rng(0).integers(4, size=shape)
    attrs = {"min_gram_length": least, "max_gram_length": most, "max_skip_count": skips, "mode": mode}
    attrs |= {"pool_int64s": [2, 0, 1, 1, 3, 0, 0, 1, 2, 2, 2, 1], "ngram_counts": [0, 2, 6]}
    attrs |= {"ngram_indexes": [3, 0, 5, 1, 2, 4], "weights": [0.5, 1.0, 1.5, 2.0, 2.5, 3.0]}
    assert_matches_peer(standard("TfIdfVectorizer", x, **attrs), x)


@pytest.mark.parametrize(("pad", "independent"), [("#", True), ("cat", False)])
def test_counted_tokens_are_row_independent_unless_padding_is_counted(pad, independent):
    model = contrib("Tokenizer", TEXTS, mark=0, mincharnum=1, pad_value=pad, tokenexp="[a-z]+")
    attrs = {"min_gram_length": 1, "max_gram_length": 2, "max_skip_count": 0, "mode": "TF", "ngram_counts": [0, 2]}
    attrs |= {"pool_strings": ["cat", "the", "the", "hat"], "ngram_indexes": [0, 1, 2]}
    model.graph.node.append(helper.make_node("TfIdfVectorizer", ["y0"], ["counts"], **attrs))
    model.graph.output[0].name = "counts"
    assert_matches_peer(model, TEXTS)
    assert load(model).batching().rows_independent == independent
