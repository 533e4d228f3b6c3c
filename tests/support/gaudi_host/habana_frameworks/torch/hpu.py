"""Stands in for Intel's driver. STAND_IN_CARDS is the card's name and how many there are."""

import os

NAME, COUNT = os.environ["STAND_IN_CARDS"].split(",")


def is_available():
    if NAME == "broken":
        raise RuntimeError("synStatus=26")
    return int(COUNT) > 0


def get_device_name():
    return NAME


def device_count():
    return int(COUNT)
