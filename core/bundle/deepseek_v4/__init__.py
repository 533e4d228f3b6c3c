"""DeepSeek V4 and V4.1 come quantized, so they are only brought into a Gaudi's range and cut into rank files."""
