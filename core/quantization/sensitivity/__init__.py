"""Where rounding does the most damage, and so what is worth keeping in BF16."""
