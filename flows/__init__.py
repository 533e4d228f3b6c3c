"""Prefect flows: each reads as its list of stages."""
