"""The stages, a module for each. The folders hold what they share."""
