"""From a recipe to a plan: all that can be decided, and refused, without the weights."""
