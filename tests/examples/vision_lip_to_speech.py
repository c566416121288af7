from pathlib import Path

from tests.support.lip_videos import make_talking_mouth, publish_grid, read_portrait, write_video

NAMES = ["bbaaza", "bbat9n", "bwas8a", "bgwz2p", "bwwd5s"]  # 2 train, 1 val, 2 test


def prepare(request):
    frames, clips = [read_portrait()[40:200, 140:300]] * 15, {}
    for seed, name in enumerate(NAMES):
        audio = make_talking_mouth(seed, seconds=0.6, pitch=100 + 37 * seed)[1]
        clips[f"{name}.mpg"] = write_video(Path("clip.mpg"), frames, audio=audio).read_bytes()
    publish_grid(request.getfixturevalue("publish"), "s1", clips)
    write_video(Path("silent.mp4"), frames)
