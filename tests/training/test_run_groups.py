import pytest

from aac_datasets.base.errors import MissingDataError
from aac_datasets.training.run_groups import find_run_groups
from tests.report.run_directories import write_started_run


def write_group(directory, losses, cider=0.5, test_score=0.0, **facts):
    """Write a run per validation loss. None stands for a diverged run."""
    for seed, loss in enumerate(losses):
        log = f"epoch,val_loss,val_cider_d\n1,9,9\n2,{loss or 'nan'},{cider}\n"
        settings = {"seed": seed, "epochs": 2, "optimizer": {"name": directory.name}}
        run = write_started_run(directory / f"seed-{seed}", log=log, settings=settings, **facts)
        if loss:
            outcome = {"best_epochs": [2], "select_by": "loss", "best_score": loss}
            run.write("training.json", outcome)
            run.write("scores.json", {"test.csv": {"cider_d": test_score}})


def test_find_run_groups_ranks_by_mean_validation_score(tmp_path):
    write_group(tmp_path / "a", [1.0, 4.0], test_score=9.0)
    write_group(tmp_path / "b", [2.0, 2.5])
    write_group(tmp_path / "c", [0.1, None])
    write_group(tmp_path / "0", [None, None])
    ranking = find_run_groups(tmp_path)
    means = [(group.name, group.validation_mean) for group in ranking.groups]
    assert means == [("b", 2.25), ("a", 2.5), ("c", 0.1), ("0", None)]
    assert (ranking.metric, ranking.best.settings) == ("loss", {"optimizer.name": "b"})
    assert [run.path.name for run in ranking.best.runs.values()] == ["seed-0", "seed-1"]
    assert find_run_groups(tmp_path / "a").best.name == "a"
    assert find_run_groups(tmp_path / "a", tmp_path / "b").best.name == "b"


@pytest.mark.parametrize(
    ("loss", "facts", "note"),
    [(2.0, {"training_data_hash": "other"}, "vocabulary"), (1.0, {}, "equal in all groups")],
)
def test_find_run_groups_replaces_uninformative_loss(tmp_path, loss, facts, note):
    write_group(tmp_path / "a", [1.0], cider=0.1)
    write_group(tmp_path / "b", [loss], cider=0.2, **facts)
    ranking = find_run_groups(tmp_path)
    assert (ranking.best.name, ranking.metric) == ("b", "cider_d")
    assert note in ranking.note


def test_find_run_groups_has_no_best_for_different_validation_data(tmp_path):
    write_group(tmp_path / "a", [1.0], validation_data_hash="first")
    write_group(tmp_path / "b", [2.0], validation_data_hash="second")
    ranking = find_run_groups(tmp_path)
    assert (ranking.best, len(ranking.groups)) == (None, 2)


def test_find_run_groups_rejects_directory_without_runs(tmp_path):
    with pytest.raises(MissingDataError, match=r"no run\.json"):
        find_run_groups(tmp_path)
