"""Where FP8 does the most damage, and so what is worth keeping in BF16."""
