"""Download, import, check and repair the clips of a selection."""
