"""`aac-datasets vision`: the command groups `keywords` and `lip-to-speech`."""

COMMANDS = {
    "keywords": (
        "score keywords in images, with CLIP or a tagger",
        "aac_datasets.cli.vision_keywords",
    ),
    "lip-to-speech": (
        "synthesize speech from a silent video of the lips",
        "aac_datasets.cli.vision_lip_to_speech",
    ),
}
