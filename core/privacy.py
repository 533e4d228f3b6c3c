"""Whether users' text may be recorded. That is the operator's to say, so it is no key of a recipe or a form."""

import os

from kiln.core.recipe import Recipe, is_packaged

LOG_TEXT_VARIABLE = "KILN_LOG_TEXT"


def operator_allows_text() -> bool:
    return os.environ.get(LOG_TEXT_VARIABLE) == "1"


def may_record(recipe: Recipe, source: str) -> bool:
    return is_packaged(source) or (recipe.data.log_example and operator_allows_text())
