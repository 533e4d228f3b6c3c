"""What a Python program imports."""
