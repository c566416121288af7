"""`aac-datasets speech`: the command groups `emotion` and `transcription`."""

COMMANDS = {
    "emotion": (
        "predict arousal or valence over time, from transcripts and audio",
        "aac_datasets.cli.speech_emotion",
    ),
    "transcription": (
        "fine-tune Whisper, and transcribe files",
        "aac_datasets.cli.speech_transcription",
    ),
}
