"""The string operators against ONNX Runtime, whose regular expressions are RE2's own."""

import itertools
import random

import numpy as np
import pytest

import tensorkiln as tk
from harness import check, model_of, node, onnx_runtime, run_testbench


def words(*items):
    return np.array(items, object)


def random_pattern(rng, depth=3):
    if depth == 0:
        return rng.choice([*"ab.^$é", r"\b", r"\B", r"\W", "[^a]", "(?i:A)", "(?m:^)", r"\n"])
    a, b = (random_pattern(rng, rng.randrange(depth)) for _ in range(2))
    repeat = rng.choice(["*", "+", "?", "{2}", "{1,2}", "{2,}", "*?"])
    return rng.choice([a + b, f"({a}|{b})", f"(?:{a}){repeat}{b}"])


def test_patterns_match_as_in_re2():
    rng = random.Random(0)
    patterns = [random_pattern(rng) for _ in range(40)]
    patterns += ["", "a|", r"\pL+", r"\p{^Lu}\PL", "[[:alpha:]-]+", "[]a]", "[^]a]*", r"\Qa.\E+"]
    patterns += [
        "(?i)[k-s]+",
        "(?i)[^É]",
        "(?s).*",
        r"\x61\x{1F600}?",
        r"\141\z",
        "a{,2}",
        "(?P<n>b)",
    ]
    texts = ["".join(x) for n in range(4) for x in itertools.product("abé\n", repeat=n)]
    texts += ["A", "É", "K", "\u212a", "a😀", "a..", "]", "a-b", "a{,2}", "日本", "a1"]
    nodes = [node("RegexFullMatch", "x", f"y{n}", pattern=text) for n, text in enumerate(patterns)]
    check(nodes, {"x": words(*texts)}, outputs=" ".join(each.output[0] for each in nodes))


@pytest.mark.parametrize(
    "pattern",
    ["(a", "a)", "[a", "*a", "a**", "a{3,2}", "[b-a]", r"(a)\1", "(?=a)", "a\\", r"\p{Tamil}"],
)
def test_bad_patterns_are_refused(pattern):
    with pytest.raises(tk.Error, match="the pattern"):
        tk.compile(model_of([node("RegexFullMatch", "x", pattern=pattern)], {"x": words("a")}))


@pytest.mark.parametrize(
    "attributes", [{}, {"maxsplit": 1}, {"delimiter": "a"}, {"delimiter": "é,", "maxsplit": 2}]
)
def test_splitting(attributes):
    x = words("a" * 64, "  x  y\tz\u00a0w ", "1é,é,2é,3é", "a " * 31 + "a", "é,", " ").reshape(2, 3)
    check([node("StringSplit", "x", "y n", **attributes)], {"x": x}, oracle=tk.evaluate)


@pytest.mark.parametrize("action", ["NONE", "LOWER", "UPPER"])
def test_normalizing(action):
    x = words("The", "ÉTÉ", "the", "ΩΣ Straße", "", "𐐀ⱥ", "été")[None]
    attributes = {"stopwords": ["the", "Été", "x" * 99], "is_case_sensitive": action == "NONE"}
    nodes = [node("StringNormalizer", "x", case_change_action=action, **attributes)]
    compiled = check(nodes, {"x": x}, oracle=tk.evaluate)
    assert compiled(np.full((1, 7), "the", object)).tolist() == [[""]]


def test_strings_at_their_capacity_under_sanitizers(tmp_path):
    nodes = [
        node("StringSplit", "x", "pieces counts", delimiter=","),
        node("StringSplit", "x", "unspaced lengths"),
        node("StringNormalizer", "x", "upper", case_change_action="UPPER", stopwords=["a"]),
        node("RegexFullMatch", "x", "matches", pattern=".*é"),
        node("Cast", "numerals", "numbers", to=7),
        node("Cast", "numbers", "spelled", to=8),
    ]
    inputs = {
        "x": words("," * 20, "é" * 10, "a", "", "x " * 10, "😀" * 5),
        "numerals": words("-9223372036854775808", "1e300", "nan", "9" * 20),
    }
    model = model_of(nodes, inputs, outputs="pieces unspaced upper matches spelled")
    compiled = tk.compile(model, max_string=20, target="portable")
    run_testbench(compiled, inputs, tk.evaluate(model, inputs), tmp_path)


def test_bytes_that_are_no_utf8_pass_through():
    x = words(b"a\xff", b"\xc3", b"\xed\xa0\x80b", b"\xe0\x80\x80")
    nodes = [node("StringNormalizer", "x", case_change_action="UPPER")]
    got = tk.compile(model_of(nodes, {"x": x}))(x)
    assert [text.encode(errors="surrogateescape") for text in got] == [y.upper() for y in x]


def test_a_result_that_is_too_long_is_an_error():
    nodes = [
        node("StringConcat", "x tail", "joined"),
        node("StringNormalizer", "joined", case_change_action="LOWER"),
    ]
    given = {"x": words("ABCDEF")}
    compiled = check(nodes, given, {"tail": words("é")}, oracle=tk.evaluate, max_string=8)
    for text in ["1234567", "ȺȺȺ"]:
        with pytest.raises(tk.InputError, match="at most 8 bytes"):
            compiled([text])


@pytest.mark.parametrize(("mode", "textual"), [("TF", True), ("IDF", False), ("TFIDF", True)])
def test_counting_ngrams(mode, textual):
    rng = np.random.default_rng(1)
    grams = [[3], [0], [1, 2], [2, 1], [0, 0], [3, 1], [1, 2, 3], [2, 2, 0]]
    names = words("b", "é", "", "ab", "other") if textual else np.array([7, -2, 0, 1 << 40, 5])
    pool = {"pool_strings" if textual else "pool_int64s": names[np.concatenate(grams)].tolist()}
    vectorizer = node(
        "TfIdfVectorizer",
        "x",
        mode=mode,
        min_gram_length=1 if textual else 2,
        max_gram_length=2 if mode == "TF" else 3,
        max_skip_count=2,
        ngram_counts=[0, 2, 10],
        ngram_indexes=rng.permutation(8).tolist(),
        weights=rng.random(8).tolist(),
        **pool,
    )
    for oracle in (onnx_runtime, tk.evaluate):
        check([vectorizer], {"x": names[rng.integers(5, size=(3, 40))]}, oracle=oracle)
