"""Extract a segment of a video's audio: yt-dlp resolves the stream, and ffmpeg decodes it."""
