from pathlib import Path
from typing import Any


class Pictured(list[int]):
    def inputs(self, processor: Any) -> dict[str, Any]:
        return {}


def load_processor(folder: Path) -> Any:
    return None
