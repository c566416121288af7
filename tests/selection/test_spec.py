from contextlib import suppress
from pathlib import Path

from hypothesis import given
from hypothesis import strategies as st

from aac_datasets.base.errors import UsageError
from aac_datasets.corpora import CORPORA
from aac_datasets.selection.spec import (
    format_spec,
    parse_spec,
    resolve_default_download,
    separate_splits,
    split_spec,
)
from tests.support.properties import seeded

ROOT = Path("no root")
PUBLISHED = [
    (name, version, subset)
    for name, corpus in CORPORA.items()
    for version in corpus.versions
    for subset in (None, *corpus.list_subsets(version), *corpus.manifest.get("selections", ()))
]
TOKENS = [*CORPORA, *"@@::/\\. ~$\né", "v1", "v2", "dev", "train", "clean", "Clotho", "x" * 300]
SPEC_LIKE_TEXTS = st.lists(st.sampled_from(TOKENS), max_size=6).map("".join)


@seeded
@given(
    st.sampled_from(PUBLISHED), st.sampled_from([str.lower, str.upper]), st.sampled_from(["", " "])
)
def test_parse_spec_round_trips_published_names(published, case, space):
    name, version, subset = published
    text = case(name) + f"@{version}" * bool(version) + f":{subset}" * bool(subset)
    selection = parse_spec(f"{space}{text}{space}", ROOT)
    assert {(split.corpus, split.version) for split in selection.splits} == {(name, version)}
    assert selection.subset == subset
    assert parse_spec(selection.name, ROOT) == selection
    assert tuple(part.splits[0] for part in separate_splits(selection)) == selection.splits
    fetched = parse_spec(resolve_default_download(text + space), ROOT)
    assert fetched.name == ("wavcaps:clean" if selection.name == "wavcaps" else selection.name)


@seeded
@given(SPEC_LIKE_TEXTS | st.text())
def test_parse_spec_returns_corpus_or_path_or_raises(text):
    with suppress(UsageError):
        selection = parse_spec(text, ROOT)
        assert selection.splits if split_spec(text) else selection.path.exists()


@seeded
@given(SPEC_LIKE_TEXTS)
def test_format_spec_keeps_path_distinct_from_corpus(text):
    assert split_spec(format_spec(Path(text))) is None
    assert Path(format_spec(Path(text))) == Path(text)
