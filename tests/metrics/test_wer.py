"""Text normalization and the word error rate."""

import pytest

from aac_datasets.base.errors import UsageError
from aac_datasets.metrics.wer import normalize_text, word_error_rate
from tests.support.fsdd import DIGITS


@pytest.mark.parametrize(
    ("written", "spoken"),
    [
        *((f" {digit}.", word) for digit, word in enumerate(DIGITS)),
        ("1, 2, 3", "one two three"),
        ("21 or twenty-one", "twenty one or twenty one"),
        ("May 10th, 1851", "may tenth eighteen fifty one"),
        ("1905 1900 2000 2021", "nineteen oh five nineteen hundred two thousand twenty twenty one"),
        ("the 1980s", "the nineteen eighties"),
        ("1,851 men", "one thousand eight hundred fifty one men"),
        ("2000003", "two million three"),
        ("1st 22nd 30th 100th", "first twenty second thirtieth one hundredth"),
        ("3.05% of $1 & £20", "three point zero five percent of one dollar and twenty pounds"),
        ("007", "zero zero seven"),
        ("'Don\u2019t,' said Mr. O'Neil", "don't said mister o'neil"),
        ("Cafe\u0301 (music) uh", "café music uh"),
        ("Seven, seven.", "seven seven"),
    ],
)
def test_normalize_text_spells_numbers(written, spoken):
    assert normalize_text(written) == spoken == normalize_text(spoken.upper())


def test_normalize_text_keeps_digits_and_vowel_signs_outside_english():
    assert normalize_text("Dr. 7, हिन्दी!", "hi") == "dr 7 हिन्दी"


def test_normalize_text_spells_number_of_any_length():
    assert normalize_text("9" * 5000).split() == ["nine"] * 5000


def test_word_error_rate_pools_errors_over_words():
    references = ["the cat sat down", "Seven", "one", "two"]
    # A substitution and a deletion; nothing; two insertions; a deletion.
    texts = ["the bat sat", "7.", "1, 1, 1", ""]
    assert word_error_rate(references, texts) == pytest.approx(100 * 5 / 7)
    assert word_error_rate(["...", "a b"], ["uh", "a b"]) == 50


@pytest.mark.parametrize("pair", [("a b", "a c"), (["a"], []), (["?"], ["a"])])
def test_word_error_rate_rejects_invalid_input(pair):
    with pytest.raises(UsageError):
        word_error_rate(*pair)


@pytest.mark.parametrize(
    ("written", "readings"),
    [
        ("$5 million", "five million dollars"),
        ("£1.5bn", "one point five billion pounds"),
        ("a $1 billion deal", "a one billion dollar deal"),
        ("$30k", "thirty thousand dollars"),
        ("$2.50", "two dollars fifty cents|two dollars and fifty cents|two fifty"),
        ("$1.01", "one dollar one cent|a dollar and a cent"),
        ("$0.99 or 5¢", "ninety nine cents or five cents"),
        ("£3.20", "three pounds twenty pence|three pounds twenty"),
        ("$4.00 and 20 €", "four dollars and twenty euros"),
        ("6s and 7s", "sixes and sevens"),
        ("100s or 1000s", "hundreds or thousands"),
        ("6s", "six seconds"),
        ("the '80s or 1990's", "the eighties or nineteen nineties"),
        ("105", "one hundred five|a hundred and five|one oh five"),
        ("2021", "twenty twenty one|two thousand and twenty one"),
        ("1,500", "one thousand five hundred|fifteen hundred"),
        ("3,000,000,000,000", "three trillion"),
        ("3:05pm to 4:00", "three oh five pm to four o'clock"),
        ("-5°", "minus five degrees|negative five degrees"),
        ("5-10%", "five ten percent|five ten per cent"),
        (".5 or 0.25", "point five or zero point two five"),
        ("1½ or 3/4", "one and a half or three quarters"),
        ("2.5 million", "two point five million|two and a half million"),
        ("24/7", "twenty four seven"),
    ],
)
def test_word_error_rate_accepts_each_reading_of_a_number(written, readings):
    for spoken in readings.split("|"):
        assert word_error_rate([spoken], [written]) == 0
        assert word_error_rate([written], [spoken]) == 0
    assert word_error_rate([written], [written]) == 0


@pytest.mark.parametrize(
    ("reference", "transcription", "expected"),
    [
        ("five million dollars", "$6 million", 100 / 3),
        ("five million dollars", "£5 million", 100 / 3),
        ("two dollars fifty cents", "$2.15", 25),
        ("$2.50", "250", 50),
        ("minus five", "5", 50),
    ],
)
def test_word_error_rate_counts_a_different_number(reference, transcription, expected):
    assert word_error_rate([reference], [transcription]) == pytest.approx(expected)


@pytest.mark.parametrize("word", ["ශ්\u200dරී", "می\u200cروم", "क्\u200dष", "hy\xadphen"])
def test_word_error_rate_ignores_invisible_characters_in_words(word):
    visible = "".join(filter(str.isprintable, word))
    assert normalize_text(word, "si") == visible
    assert word_error_rate([f"{word} x"], [f"{visible} y"], "si") == 50


def test_word_error_rate_counts_characters_of_unspaced_scripts():
    assert word_error_rate(["今天天气很好。"], ["今天 天气 真好"], "zh") == pytest.approx(100 / 6)
    assert word_error_rate(["สวัสดี"], ["สวัสดา"], "th") == 50


def test_normalize_text_lowercases_turkish_i():
    assert normalize_text("İSTANBUL ILIK", "tr") == "istanbul \u0131l\u0131k"
    assert normalize_text("İstanbul IS") == "istanbul is"
