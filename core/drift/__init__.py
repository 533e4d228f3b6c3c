"""Fresh traffic, and how far it has moved from what a bundle was calibrated for."""
