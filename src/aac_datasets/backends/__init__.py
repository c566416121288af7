"""Device-specific code. No other package branches on the device or calls a private torch API."""
