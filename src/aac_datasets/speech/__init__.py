"""Emotion over time, and transcription by transfer learning."""
