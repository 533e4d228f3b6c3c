"""Count the layers whose weights are in memory, without the help of the garbage collector, which may come late."""

import gc
import weakref
from contextlib import contextmanager
from unittest import mock

from kiln.core.calibration.layerwise import LayerwiseModel


@contextmanager
def resident_layers():
    """Yields a list that gets, for each layer that is loaded, how many earlier ones were still held."""
    load, loaded, counts = LayerwiseModel.load_layer, [], []

    def watched(model, index):
        counts.append(sum(any(weight() is not None for weight in layer) for layer in loaded))
        module = load(model, index)
        loaded.append([weakref.ref(weight) for weight in module.parameters()])
        return module

    gc.disable()
    try:
        with mock.patch.object(LayerwiseModel, "load_layer", watched):
            yield counts
    finally:
        gc.enable()
