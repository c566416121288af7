"""Keywords in images, and speech from lip video."""
