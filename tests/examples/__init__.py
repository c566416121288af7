"""Per-page setup of the manual's examples: `prepare(request)` in a module named as the page."""
