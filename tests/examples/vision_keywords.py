from pathlib import Path

from tests.support.images import (
    publish_flickr8k_images,
    write_clip,
    write_image_corpus,
    write_resnet,
)


def prepare(request):
    # A local directory takes precedence over the Hub id of the same name.
    write_clip(Path("laion/CLIP-ViT-B-32-laion2B-s34B-b79K"))
    write_resnet(Path("microsoft/resnet-50"))
    write_image_corpus(Path("photos"), [("trip", 3)])
    publish_flickr8k_images(request.getfixturevalue("publish"))
