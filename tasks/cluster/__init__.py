"""Spread a stage's work over Ray."""
