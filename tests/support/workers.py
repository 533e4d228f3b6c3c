"""Parts done in this process, as a worker would get them."""

import pickle
import tempfile
from pathlib import Path

from kiln.core.errors import KilnError


class Workers:
    def __init__(self, fail_after=None, fail_at=None):
        self.done, self.fail_after, self.fail_at = [], fail_after, fail_at

    def __call__(self, parts):
        for part in parts:
            if len(self.done) == self.fail_after or part.name == self.fail_at:
                raise KilnError("lost")
            with tempfile.TemporaryDirectory() as scratch:
                result = pickle.loads(pickle.dumps(part.work))(Path(scratch))
            self.done.append(part.name)
            yield result
