import sys

from benchmarks import harness


def test_run_script_hides_pythonpath_from_peer(monkeypatch, tmp_path):
    monkeypatch.setattr(harness, "_PEERS", tmp_path)
    monkeypatch.setenv("PYTHONPATH", "ours")
    (peer := tmp_path / "python").symlink_to(sys.executable)
    script = "import json, os; print(json.dumps(os.environ.get('PYTHONPATH')))"
    assert [harness.run_script(python, script) for python in (sys.executable, peer)] == [
        "ours",
        None,
    ]


def test_format_results_lists_rows_without_peer_apart():
    recall = harness.Result(99.5, 99, "% found", True, {"pairs": 3}, has_peer=False)
    lines = harness.format_results({"recall": recall, "load": harness.Result(1, 3, "ms")})
    assert lines.splitlines() == [
        "Ratios to a peer",
        "  load    3.00x: ours 1, baseline 3 ms",
        "Without a peer",
        "  recall  99.5 % found (reference: 99)",
        "          pairs: 3",
    ]
    assert {"ours", "baseline", "ratio"} <= recall.to_dict().keys()
