def prepare(request):
    """Let the blocks import the page's `matcher.py`, as a script beside it can."""
    request.getfixturevalue("monkeypatch").syspath_prepend(request.getfixturevalue("tmp_path"))
