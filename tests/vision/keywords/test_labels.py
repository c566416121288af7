import pytest

from aac_datasets.base.errors import UsageError
from aac_datasets.vision.keywords.labels import KEYWORDS, count_mentions, read_keywords


@pytest.mark.parametrize(
    "content",
    [
        "dog\ntennis ball\ncafé".encode(),
        '\ufeffKeyword\r\n"dog"\r\n\r\n tennis\xa0 ball \r\ncafe\u0301\r\nDOG\r\n'.encode(),
        "# mine, 3 of them\ndog, tennis ball;\tcafé\n".encode("utf-16"),
        "count;keyword\n3;dog\n2;tennis ball\n1;café\n".encode(),
    ],
)
def test_read_keywords_accepts_saved_forms(tmp_path, content):
    (tmp_path / "keywords.txt").write_bytes(content)
    assert read_keywords(tmp_path / "keywords.txt") == ["dog", "tennis ball", "café"]


@pytest.mark.parametrize("keywords", [[], ["dog", " "], [3]])
def test_read_keywords_refuses_list_without_words(keywords):
    with pytest.raises(UsageError, match="`keywords`"):
        read_keywords(keywords)


def test_count_mentions_matches_whole_words_once_per_caption():
    captions = [
        ["A Dog, and a dog.", "dog"],
        ["Two dogs, a dog's t-shirt", "A tennis  ball", "ball"],
    ]
    counts = count_mentions(captions, ["dog", "shirt", "Tennis ball", "ball"])
    assert counts.tolist() == [[2, 0, 0, 0], [0, 0, 1, 2]]


def test_count_mentions_equals_splitting_at_spaces_on_flickr8k(shared):
    directory = shared / "data/vision/flickr8k"
    assert read_keywords(directory / "keywords.txt") == list(KEYWORDS)
    lines = (directory / "Flickr8k.token.txt").read_text().splitlines()
    captions = [[line.partition("\t")[2]] for line in lines]
    expected = [[keyword in text.lower().split() for keyword in KEYWORDS] for (text,) in captions]
    assert count_mentions(captions, KEYWORDS).tolist() == expected
