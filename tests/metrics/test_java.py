"""METEOR runs its real jar. SPICE's parser is not installable, so a script replaces `java`."""

import gc
import os
import sys

import numpy as np
import pytest

from aac_datasets.base.errors import AacDatasetsError, DataError, UsageError
from aac_datasets.metrics import Scorer, registry
from aac_datasets.metrics.java import Meteor
from tests.support.fense import install_fake_fense_models

REFERENCES = [["A dog barks.", "Barking"], ["Rain falls"], ["A bell rings"]]
CANDIDATES = ["A dog, barking.", "rain falls", "wind"]
JARS = ("stanford-corenlp-3.6.0.jar", "stanford-corenlp-3.6.0-models.jar")
USER_ENVIRONMENT = {
    name: os.environ.get(name, "") for name in ("AAC_DATASETS_JAVA_PATH", "AAC_DATASETS_CORENLP")
}
# Scores the fraction of the candidate's words that occur in a reference, in reverse clip order.
SPICE = """
clips = json.load(open(arguments[arguments.index("edu.anu.spice.SpiceScorer") + 1]))
def score(clip):
    test = clip["test"].split()
    return sum(word in " ".join(clip["refs"]).split() for word in test) / len(test)
items = [{"image_id": clip["image_id"], "scores": {"All": {"f": score(clip)}}} for clip in clips]
json.dump(items[::-1], open(arguments[arguments.index("-out") + 1], "w"))
"""


@pytest.fixture
def fake_java(tmp_path, monkeypatch):
    def install(body, version="11.0.2"):
        executable = tmp_path / "my java"
        executable.write_text(
            f"#!{sys.executable}\nimport json, sys\narguments = sys.argv[1:]\n"
            "if arguments == ['-version']:\n"
            f"    print('openjdk version \"{version}\"'); sys.exit()\n" + body
        )
        executable.chmod(0o755)
        monkeypatch.setenv("AAC_DATASETS_JAVA_PATH", str(executable))

    for name in JARS:
        (tmp_path / name).touch()
    monkeypatch.setenv("AAC_DATASETS_CORENLP", str(tmp_path))
    return install


def test_meteor_equals_golden_scores_and_shares_process(java, golden):
    scorer = Scorer(golden.references, "meteor")
    scores = scorer.score(golden.get_texts("candidate"))
    np.testing.assert_allclose(scores.per_clip["meteor"], golden.get_scores("meteor"), atol=1e-12)
    assert scores.corpus["meteor"] == pytest.approx(0.1919939463, abs=1e-9)
    assert scores.intervals["meteor"][0] < scores.corpus["meteor"] < scores.intervals["meteor"][1]

    # A second scorer shares the process. The field separator is removed from the captions.
    separator_scorer = Scorer(
        [["a dog ||| rain"], ["café"], ["a"], ["|||"]], "meteor", tokenization="none"
    )
    assert separator_scorer.score(["a dog rain", "café |||", "", "a"]).per_clip[
        "meteor"
    ].tolist() == [
        1,
        1,
        0,
        0,
    ]
    (meteor,) = (
        instance for instance in registry._shared_instances.values() if isinstance(instance, Meteor)
    )
    process = meteor._aligner.process
    del scorer, separator_scorer, meteor
    gc.collect()
    assert process.returncode is not None


def test_meteor_reports_crash_and_restarts(fake_java):
    fake_java(
        "for line in sys.stdin:\n"
        "    if 'wind' in line: sys.exit('java.lang.OutOfMemoryError\\n\\tat somewhere')\n"
        "    print('2 2 0 0 2 2' + ' 0' * 14 + ' 1 2 2', flush=True)"
    )
    scorer = Scorer(REFERENCES, "meteor")
    with pytest.raises(DataError, match=r"failed: java.lang.OutOfMemoryError. Check"):
        scorer.score(CANDIDATES)
    assert scorer.corpus_scores(["a", "b", "c"]) == {"meteor": 1}


@pytest.mark.parametrize("version", ["1.8.0_402", "13"])
def test_spider_averages_spice_and_cider_d(fake_java, version):
    fake_java(SPICE, version)
    scores = Scorer(REFERENCES, ["spice", "spider", "cider_d"]).score(CANDIDATES)
    assert scores.per_clip["spice"].tolist() == [1, 1, 0]
    assert scores.corpus["spider"] == pytest.approx((2 / 3 + scores.corpus["cider_d"]) / 2)


def test_spider_fl_loads_dependencies(fake_java, publish, tmp_path):
    fake_java(SPICE)
    install_fake_fense_models(publish, tmp_path / "bert")
    references = [
        [f"{a} {b}"] for a in ("dog", "rain", "a", "z9") for b in ("x", "barks", "and", "q")
    ]
    candidates = [text for (text,) in references]
    components = Scorer(references, ["spider", "fer"]).score(candidates).per_clip
    assert 0 < components["fer"].mean() < 1
    expected = np.where(components["fer"], components["spider"] / 10, components["spider"]).mean()
    actual = Scorer(references, "spider_fl").corpus_scores(candidates)
    assert actual == pytest.approx({"spider_fl": expected})


@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("sys.exit('Could not reserve enough space')", "failed: Could not reserve"),
        ("", "exited without output"),
        (SPICE.replace("score(clip)}", "None}"), "SPICE's Java program failed"),
        (SPICE.replace("score(clip)}", "0}"), "scores 0 for a caption against itself"),
    ],
)
def test_spice_self_test_reports_failure(fake_java, body, message):
    fake_java(body)
    with pytest.raises(DataError, match=message):
        Scorer(REFERENCES, "spider")


def test_spice_lists_unmet_requirements_without_downloading(fake_java, tmp_path, mirror):
    fake_java(SPICE, "17.0.1")
    (tmp_path / JARS[1]).unlink()
    with pytest.raises(
        AacDatasetsError, match=f"(?s)Java 8 to 13.*Java 17.*needs {JARS[1]}, which"
    ):
        Scorer(REFERENCES, "spice")
    assert mirror.requests == []


def test_meteor_reports_missing_java(monkeypatch, tmp_path):
    monkeypatch.setenv("PATH", str(tmp_path))
    with pytest.raises(UsageError, match="METEOR needs Java"):
        Scorer(REFERENCES, ["cider_d", "meteor"])
    assert Scorer(REFERENCES).corpus_scores(CANDIDATES)["vocabulary"] == 6


def test_meteor_reports_missing_extra(fake_java, monkeypatch):
    fake_java("")
    monkeypatch.setitem(sys.modules, "pycocoevalcap", None)
    with pytest.raises(UsageError, match=r"extra `java`"):
        Scorer(REFERENCES, "meteor")


@pytest.mark.live
@pytest.mark.skipif(not USER_ENVIRONMENT["AAC_DATASETS_CORENLP"], reason="set AAC_DATASETS_CORENLP")
def test_spice_jar_equals_golden_scores(golden, monkeypatch):
    for name, value in USER_ENVIRONMENT.items():
        monkeypatch.setenv(name, value)
    scores = Scorer(golden.references, "spice").score(golden.get_texts("candidate"))
    np.testing.assert_allclose(scores.per_clip["spice"], golden.get_scores("spice"), atol=1e-9)
