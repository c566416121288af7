"""The default paths of this process. A setter overrides the environment; None reverts it.

`zip_path` exists for aac-datasets 0.7. No zip program is run.
"""

from functools import partial

from aac_datasets.base.environment import get_default_path, set_default_path

get_default_root = partial(get_default_path, "root")
set_default_root = partial(set_default_path, "root")
get_default_ffmpeg_path = partial(get_default_path, "ffmpeg_path")
set_default_ffmpeg_path = partial(set_default_path, "ffmpeg_path")
get_default_ytdlp_path = partial(get_default_path, "ytdlp_path")
set_default_ytdlp_path = partial(set_default_path, "ytdlp_path")
get_default_zip_path = partial(get_default_path, "zip_path")
set_default_zip_path = partial(set_default_path, "zip_path")
