import pytest

from aac_datasets import MACS, AudioCaps, AudioFolder, Clotho, WavCaps
from tests.support.archives import make_noise_clip


@pytest.mark.parametrize(
    ("dataset_class", "option", "advice"),
    [
        (Clotho, "split", "Did you mean subset="),
        (WavCaps, "subsets", "Did you mean subset="),
        (Clotho, "sr", "Did you mean target_sr="),
        (AudioCaps, "sample_rate", "Did you mean target_sr="),
        (AudioCaps, "yt_dlp_path", "Did you mean ytdlp_path="),
        (MACS, "data_dir", "Did you mean root="),
        (MACS, "embedding", "Did you mean embeddings="),
        (AudioFolder, "sampling_rate", "Did you mean target_sr="),
        (WavCaps, "colour", "Its options are: root, subset"),
    ],
)
def test_unknown_option_suggests_parameter(tmp_path, dataset_class, option, advice):
    with pytest.raises(TypeError, match=f"{dataset_class.__name__} has no .*{option}.*{advice}"):
        dataset_class(tmp_path, **{option: 1})


def test_audiocaps_at_absent_rate_advises_target_sr(publish, root, caplog):
    publish.audiocaps()
    dataset = AudioCaps(root, "val", download=True, download_audio=False)
    path = root / dataset.table.value("path", 0)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(make_noise_clip(path.name, 0.1, 32000))
    caplog.clear()
    assert len(AudioCaps(root, "val", sr=16000)) == 0
    assert "target_sr=16000" in caplog.text
    assert "download" not in caplog.text
    assert AudioCaps(root, "val", target_sr=16000)[0]["audio"].shape == (1, 1600)
