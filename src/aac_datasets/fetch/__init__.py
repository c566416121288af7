"""Verified HTTP downloads, archives, remote zips, the Hugging Face Hub and YouTube."""
