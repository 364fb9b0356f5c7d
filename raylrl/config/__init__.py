"""Typed settings, and how profiles, files and overrides resolve into them."""
