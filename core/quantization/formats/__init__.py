"""The forms in which a bundle holds a matrix. All that differs between them is in one object each."""
