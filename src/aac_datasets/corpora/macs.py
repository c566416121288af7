"""MACS: 10 s scenes from TAU Urban Acoustic Scenes 2019, with two to five captions each."""

import pyarrow as pa
import yaml

from aac_datasets.base.errors import format_names
from aac_datasets.corpora.split import Split
from aac_datasets.corpora.table import STRING_LIST, build_clip_columns

# Every scalar stays text: a caption or a tag such as "no" must not become a boolean.
_LOADER = getattr(yaml, "CBaseLoader", yaml.BaseLoader)


def read_clips(split: Split) -> pa.Table:
    """Read the clip columns of `split`."""
    file = split.get_file("captions")
    try:
        clips = yaml.load(file.read_text(), _LOADER)["files"]
        names = [clip["filename"] for clip in clips]
        clip_annotations = [clip["annotations"] for clip in clips]
        captions = [
            [annotation["sentence"] for annotation in values] for values in clip_annotations
        ]
        annotators = [
            [int(annotation["annotator_id"]) for annotation in values]
            for values in clip_annotations
        ]
        tags = [
            [list(annotation["tags"] or []) for annotation in values] for values in clip_annotations
        ]
    except (yaml.YAMLError, KeyError, TypeError, ValueError) as error:
        raise file.make_error(f"it is not MACS's list of annotations ({error})") from None
    file.validate_file_names(names)

    competence_by_id = read_competences(split)
    scenes_file = split.get_file("scenes")
    scenes = scenes_file.read_csv("filename", "scene_label", "identifier").columns
    row_by_name = {path.rpartition("/")[2]: row for row, path in enumerate(scenes["filename"])}
    if unlisted := [name for name in names if name not in row_by_name]:
        raise scenes_file.make_error(f"it lacks {format_names(unlisted)}")
    return build_clip_columns(
        "macs",
        split.subset,
        split.audio_directory,
        names,
        captions=captions,
        source="tau",
        source_id=[name.removesuffix(".wav") for name in names],
        duration=[10.0] * len(names),
        extra_columns={
            "annotators_ids": annotators,
            "competences": pa.array(
                [
                    [competence_by_id.get(annotator) for annotator in values]
                    for values in annotators
                ],
                pa.list_(pa.float64()),
            ),
            "tags": pa.array(tags, pa.list_(STRING_LIST)),
            "identifier": [scenes["identifier"][row_by_name[name]] for name in names],
            "scene_label": [scenes["scene_label"][row_by_name[name]] for name in names],
        },
    )


def read_competences(split: Split) -> dict[int, float]:
    """Return the competence score of each annotator id of `split`."""
    file = split.get_file("competence")
    columns = file.read_csv("annotator_id", "competence").columns
    try:
        return dict(
            zip(map(int, columns["annotator_id"]), map(float, columns["competence"]), strict=True)
        )
    except ValueError as error:
        raise file.make_error(str(error)) from None
