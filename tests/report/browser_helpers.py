"""Helpers that read a page and play its clips in the browser."""

import numpy as np
import soundfile

MARKUP = [
    "</script><script>alert(1)</script>",
    '<img src=x onerror="alert(2)">',
    "<!--<script> {{ 7 * 7 }} &amp; \\u0041 ${x} $\\frac{$",
    "a\N{LINE SEPARATOR}b \N{RIGHT-TO-LEFT OVERRIDE}c 犬 🐕",
]
PLAY_SCRIPT = """(clip) => new Promise((resolve) => {
    const audio = clip.querySelector("audio");
    if (!audio) return resolve(null);
    audio.muted = true;
    const timer = setInterval(() => {
        const played = audio.played.length && audio.played.end(0) > audio.played.start(0);
        if (audio.isConnected && !played) return audio.play().catch(() => {});
        clearInterval(timer);
        resolve(audio.isConnected ? [audio.played.start(0), audio.duration] : null);
    }, 20);
    setTimeout(() => resolve("stalled"), 20000);
})"""


def get_texts(page, selector):
    return page.locator(selector).all_text_contents()


def get_text(page, selector):
    return " ".join(" ".join(get_texts(page, selector)).split())


def read_table(page, section):
    return [
        [" ".join(cell.split()) for cell in row.locator("th, td").all_inner_texts() if cell]
        for row in page.locator(f"{section} tr").all()
    ]


def get_clip_names(page):
    return get_texts(page, ".clip h3")


def get_status(page):
    return get_text(page, "#status").replace("\N{EN DASH}", "-")


def play_clips(page):
    """Play each clip until it advances. Return {name: (start time, duration) or None}."""
    clips = page.locator(".clip").all()
    return {
        name: clip.evaluate(PLAY_SCRIPT)
        for name, clip in zip(get_clip_names(page), clips, strict=True)
    }


def get_played_durations(page):
    return {name: played and round(played[1], 1) for name, played in play_clips(page).items()}


def write_tone(path, seconds=0.5, rate=16000, hertz=440, channels=1, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    tone = 0.3 * np.sin(2 * np.pi * hertz * np.arange(round(seconds * rate)) / rate)
    soundfile.write(path, np.tile(tone[:, None], channels), rate, **options)
    return path
