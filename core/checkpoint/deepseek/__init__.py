"""DeepSeek V4 and V4.1: their published checkpoints, and the per-rank files that are cut from them."""
