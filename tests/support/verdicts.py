"""Where a release has ended up."""


def aliases(mlflow, name):
    return {alias: int(number) for alias, number in mlflow.get_registered_model(name).aliases.items()}


def waits_for(outcome):
    """The reasons for which it waits for approval, as it must."""
    assert (outcome.verdict, outcome.faithful, outcome.release) == ("inconclusive", "pass", None), outcome.reasons
    assert outcome.challenger, outcome.reasons
    return "; ".join(outcome.reasons)
