"""The backend `simulated`: a bundle's quality from the layer-by-layer pass, in one layer's memory."""
