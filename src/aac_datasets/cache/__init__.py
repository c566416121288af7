"""The embedding cache: a directory of HDF5 shards that hold frame embeddings.

One clip takes this path from `embed` to its shard:

1. `api.embed` reads each SPEC into a clip table and opens the `directory.CacheDirectory`.
2. `job.update_cache` selects this worker's rows (`distributed`), looks them up in the cache
   (`index.TableLookup`), and creates a task for each clip without a valid entry.
3. `pipeline.run_pipeline` hashes, decodes and encodes the clip in a worker thread, and yields a
   `format.ShardEntry`.
4. `writer.ShardWriter` buffers the entry and writes it with `format.write_shard`.

`reader.EmbeddingCache` reads the frames back, through the same lookup.
"""

from aac_datasets.cache.api import embed, embed_clips, ensure_embedded
from aac_datasets.cache.frames import embed_files
from aac_datasets.cache.job import EmbedReport
from aac_datasets.cache.pipeline import SkippedClip
from aac_datasets.cache.reader import ClipEmbeddings, EmbeddingCache

__all__ = [
    "ClipEmbeddings",
    "EmbedReport",
    "EmbeddingCache",
    "SkippedClip",
    "embed",
    "embed_clips",
    "embed_files",
    "ensure_embedded",
]
