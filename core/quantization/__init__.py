"""From measurements to scales, and from scales to prepared weights."""
