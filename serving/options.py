"""The options of `kiln serve` and of `kiln.api.serve`, checked before anything heavy is imported."""

import os
from collections.abc import Mapping
from pathlib import Path
from typing import Annotated, Any

from pydantic import AfterValidator, BaseModel, BeforeValidator, ConfigDict, Field, ValidationError

from kiln.core.choices import KvCache, Route, ServingChoice
from kiln.core.errors import InputError
from kiln.serving.flags import LENGTH_FLAG, flag_value

Count = Annotated[int, Field(ge=1)]
File = Annotated[Path, AfterValidator(Path.expanduser)]
ModelName = Annotated[
    str, Field(min_length=1), BeforeValidator(lambda name: os.fspath(name) if isinstance(name, os.PathLike) else name)
]


class ServeOptions(BaseModel):
    """Each is a flag of `kiln serve`. None leaves the choice to the model."""

    model_config = ConfigDict(frozen=True, extra="ignore")

    model: ModelName
    backend: ServingChoice
    port: Count | None  # None: any that is free
    tp: Count | None
    pp: Count | None
    dp: Count | None
    expert_parallel: bool | None
    max_model_len: Count | None
    kv_cache: KvCache | None
    route: Route
    allow_failed: bool
    allow_untuned: bool
    original: ModelName | None
    quant_config: File | None
    buckets: File | None
    boot_timeout: Annotated[float, Field(gt=0)]  # seconds without progress
    extra_flags: list[str]  # for vLLM

    @property
    def uses_inc(self) -> bool:
        return self.route == "inc" or bool(self.quant_config)

    @property
    def is_registered(self) -> bool:
        return self.model.startswith("models:")


def parse_options(values: Mapping[str, Any]) -> ServeOptions:
    try:
        options = ServeOptions.model_validate(values)
    except ValidationError as error:
        first = error.errors()[0]
        raise InputError(f"{first['loc'][0]} cannot be used. {first['msg']}.") from None
    if flag_value(options.extra_flags, "--port") is not None:
        raise InputError("Kiln must know the server's port. Give --port before the --.")
    if options.max_model_len and flag_value(options.extra_flags, LENGTH_FLAG) is not None:
        raise InputError(f"{LENGTH_FLAG} is given both before and after the --. Keep one.")
    return options
