"""This machine: its cards, their locks, and its processes."""
