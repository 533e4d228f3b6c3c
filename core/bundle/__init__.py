"""Bundles: their kinds, and how each is written, sized and verified."""
