"""The preset `auto`: which scheme to try next, and what to make it of."""
