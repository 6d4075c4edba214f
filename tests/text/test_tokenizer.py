import json
import random

import pytest
from text_support import FAMILIES, SPECIAL, TAGS, StraitError, random_text
from tokenizers import Tokenizer
from tokenizers.pre_tokenizers import ByteLevel


@pytest.fixture(params=[*FAMILIES, "real"])
def reference(request, driver, trained):
    """Loads the same tokenizer into the driver and into `tokenizers`."""
    folder = trained.get(request.param) or request.getfixturevalue("smollm2")
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    assert driver("load_tokenizer", folder) == tokenizer.get_vocab_size()
    return tokenizer


def test_random_text_gets_the_same_ids(driver, reference):
    rng = random.Random(1)
    for _ in range(1500):
        text = random_text(rng, [*SPECIAL, *TAGS, "brownfox"])
        assert driver("encode", text) == reference.encode(text).ids, ascii(text)


def test_random_ids_get_the_same_text(driver, reference):
    rng = random.Random(2)
    size = reference.get_vocab_size()
    for _ in range(500):
        ids = [
            rng.randrange(*rng.choice([(300,), (size,), (size - 15, size + 5)])) for _ in range(12)
        ]
        skip = rng.random() < 0.5
        assert driver("decode", ids=ids, skip_special=skip) == reference.decode(ids, skip), ids


@pytest.mark.parametrize("unit", ["e", " ", "\n ", "7", "<|", "\u0307\u0323"])
def test_a_megabyte_of_one_thing(driver, trained, unit):
    driver("load_tokenizer", trained["qwen3_5"])
    reference = Tokenizer.from_file(str(trained["qwen3_5"] / "tokenizer.json"))
    short = unit * 5000 + "x"
    assert driver("encode", short) == reference.encode(short).ids
    text = unit * (2**20 // len(unit.encode()))
    decoded = driver("decode", ids=driver("encode", text), skip_special=True)
    assert decoded == reference.normalizer.normalize_str(text)


@pytest.fixture
def description(trained):
    return json.loads((trained["qwen3_5"] / "tokenizer.json").read_text())


def load(driver, folder, description):
    (folder / "tokenizer.json").write_text(json.dumps(description))
    return driver("load_tokenizer", folder)


def test_characters_are_classed_and_normalised_alike(driver, tmp_path, description):
    # These merges show in the ids whether a character joins the letter or the stop beside it.
    model = description["model"]
    alphabet = [token for token in model["vocab"] if len(token) == 1]
    model["merges"] = [[mark, byte] for mark in "z." for byte in alphabet]
    tokens = alphabet + ["".join(merge) for merge in model["merges"]]
    model["vocab"] = {token: index for index, token in enumerate(tokens)}
    description["added_tokens"] = []
    load(driver, tmp_path, description)
    reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
    points = [*range(0x3400), *range(0xA000, 0xAD00), *range(0xF900, 0x12000)]
    points += [*range(0x16000, 0x17000), *range(0x1D000, 0x1FC00)]
    for start in range(0, len(points), 64):
        text = "".join(f"z{c}..{c}a\u0345{c}\u0334\n" for c in map(chr, points[start : start + 64]))
        assert driver("encode", text) == reference.encode(text).ids, hex(points[start])


@pytest.mark.parametrize("family", ["qwen3_5", "smollm2"])
def test_any_order_of_merges_gets_the_same_ids(driver, trained, tmp_path, family):
    # Random merges join parts of characters to their neighbours, and show every cut between pieces.
    rng = random.Random(3)
    description = json.loads((trained[family] / "tokenizer.json").read_text())
    model = description["model"]
    alphabet = [token for token in model["vocab"] if len(token) == 1]
    description["added_tokens"] = []
    spell = ByteLevel(add_prefix_space=False, use_regex=False).pre_tokenize_str
    for characters in ["中丸文é я", "as'S1. \t\r\n\x1cé"] * 15:
        texts = ["".join(rng.choices(characters, k=40)) for _ in range(20)]
        symbols = [*spell("".join(texts))[0][0]]
        merges = []
        for _ in range(rng.choice([10, 40, 150])):
            at = rng.randrange(len(symbols) - 1)
            merges.append(symbols[at : at + 2])
            symbols[at : at + 2] = ["".join(merges[-1])]
        tokens = dict.fromkeys(alphabet + ["".join(merge) for merge in merges])
        model["vocab"] = {token: index for index, token in enumerate(tokens)}
        model["merges"] = list(dict.fromkeys(map(tuple, merges)))
        rng.shuffle(model["merges"])
        load(driver, tmp_path, description)
        reference = Tokenizer.from_file(str(tmp_path / "tokenizer.json"))
        for text in texts:
            assert driver("encode", text) == reference.encode(text).ids, ascii(text)


def test_merges_may_be_strings_and_the_file_may_have_a_byte_order_mark(
    driver, tmp_path, description
):
    text = random_text(random.Random(3), length=500)
    load(driver, tmp_path, description)
    expected = driver("encode", text)
    description["model"]["merges"] = [" ".join(pair) for pair in description["model"]["merges"]]
    (tmp_path / "tokenizer.json").write_text(json.dumps(description, sort_keys=True), "utf-8-sig")
    driver("load_tokenizer", tmp_path)
    assert driver("encode", text) == expected


def test_the_config_adds_tokens(driver, tmp_path, description):
    size = load(driver, tmp_path, description)
    config = tmp_path / "tokenizer_config.json"
    token = {"content": "<tts_pad>", "special": True}
    config.write_text(json.dumps({"added_tokens_decoder": {size: token}}))
    assert driver("load_tokenizer", tmp_path) == size + 1
    assert driver("encode", "<tts_pad>") == [size]
    assert driver("decode", ids=[size], skip_special=True) == ""
    config.write_text(json.dumps({"added_tokens_decoder": {size - 1: token}}))
    with pytest.raises(StraitError, match="to both"):
        driver("load_tokenizer", tmp_path)


@pytest.mark.parametrize(
    ("path", "value", "message"),
    [
        (["model", "type"], "Unigram", '"Unigram" is not supported'),
        (["model", "byte_fallback"], True, '"byte_fallback" is not supported'),
        (["normalizer", "type"], "NFKC", '"NFKC" is not supported'),
        (["pre_tokenizer"], {"type": "Metaspace"}, '"Metaspace" is not supported'),
        (["pre_tokenizer"], None, "without ByteLevel"),
        (["pre_tokenizer", "pretokenizers", 0, "behavior"], "Removed", '"Removed" is not'),
        (["pre_tokenizer", "pretokenizers", 0, "pattern", "Regex"], "(", "does not compile"),
        (["pre_tokenizer", "pretokenizers", 1, "add_prefix_space"], True, "add_prefix_space"),
        (["post_processor"], {"type": "BertProcessing"}, '"BertProcessing" is not supported'),
        (["decoder", "type"], "WordPiece", '"WordPiece" is not supported'),
        (["added_tokens", 0, "lstrip"], True, '"lstrip" is not supported'),
        (["added_tokens", 0, "content"], 5, "malformed"),
        (["added_tokens", 0, "id"], 1e300, "no integer"),
        (["added_tokens", 0, "id"], 0.5, "no integer"),
        (["model", "vocab", "a"], 2**40, "outside 0 to"),
        (["model", "vocab", "a"], "one", "malformed vocabulary"),
        (["model", "vocab"], {}, "no vocabulary"),
        (["model", "merges", 0], ["no", "such"], "names a token that it lacks"),
    ],
)
def test_a_file_is_refused_by_name(driver, tmp_path, description, path, value, message):
    parent = description
    for key in path[:-1]:
        parent = parent[key]
    parent[path[-1]] = value
    with pytest.raises(StraitError, match=message):
        load(driver, tmp_path, description)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        (None, "cannot read"),
        ('{"model": {"vo', "cut off"),
        ("[]", "no JSON object"),
        ("[" * 9999, "nests"),
    ],
    ids=["missing", "cut off", "list", "deep"],
)
def test_a_broken_file_is_named(driver, tmp_path, content, message):
    if content is not None:
        (tmp_path / "tokenizer.json").write_text(content)
    with pytest.raises(StraitError, match=message) as error:
        driver("load_tokenizer", tmp_path)
    assert "tokenizer.json" in str(error.value)
