from pathlib import Path

from tests.support.caption_corpus import write_clips


def prepare(request):
    write_clips(Path("my.csv"), 4)
    write_clips(Path("val.csv"), 2)
