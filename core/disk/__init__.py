"""Files on disk: atomic writes, hashes, encodings and format versions."""
