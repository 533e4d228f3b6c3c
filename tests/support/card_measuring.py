"""Measuring on the stand-in card. A child process imports this by name."""

from kiln.core.calibration import measure
from kiln.core.models.checkpoint import Checkpoint
from support.bundles import measure_samples


def measure_on_stand_in(sources, folder):
    from support.stand_in_card import CARD, OnCard

    measure.open_device = lambda name: CARD
    for family, source in sources.items():
        with OnCard():
            measure_samples(Checkpoint(source), device="hpu", round_samples=3).save(folder / family)
