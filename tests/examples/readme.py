from tests.support.captioner import publish_captioners


def prepare(request):
    publish_captioners(request.getfixturevalue("publish"), request.getfixturevalue("tmp_path"))
