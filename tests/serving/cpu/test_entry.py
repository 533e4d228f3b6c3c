import subprocess
import sys

import pytest

from kiln.serving.cpu import settings


def test_the_plugin_is_inert_until_a_target_is_named(monkeypatch):
    monkeypatch.delenv(settings.TARGET_VARIABLE, raising=False)
    code = (
        "import sys; from kiln.serving.cpu import entry; entry.register(); "
        "print(entry.platform(), sorted({'vllm', 'torch'} & set(sys.modules)))"
    )
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "None []\n"


def test_a_switch_takes_only_0_or_1(monkeypatch):
    monkeypatch.setenv(settings.REPLAY_VARIABLE, "off")
    with pytest.raises(ValueError, match="KILN_CPU_REPLAY must be 0 or 1"):
        settings.switched_on(settings.REPLAY_VARIABLE, default=True)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("options", "complaint"),
    [
        ({"dtype": "float32"}, "pass --dtype bfloat16"),
        ({"block_size": 16}, "multiple of 32"),
        ({"env": {settings.TARGET_VARIABLE: "gaudi1"}}, "must be gaudi2 or gaudi3"),
    ],
)
def test_settings_that_cannot_work_are_refused(serve, models, options, complaint):
    with pytest.raises(RuntimeError, match=complaint):
        serve(models.original("llama"), **options)
