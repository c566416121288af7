"""Errors, configuration, manifests, tables, parallelism and file operations."""
