"""Whether users' text may be recorded. That is the operator's to say, so it is no key of a recipe or a form."""

import os

LOG_TEXT_VARIABLE = "KILN_LOG_TEXT"


def operator_allows_text() -> bool:
    return os.environ.get(LOG_TEXT_VARIABLE) == "1"
