import json
import shlex

import pytest

from kiln.cli.main import main


@pytest.fixture
def printed(capsys, monkeypatch, tmp_path):
    """The JSON of a dry run of `kiln serve`, which must end with `status`."""
    monkeypatch.setenv("KILN_HOME", str(tmp_path / "home"))

    def printed(model, *flags, status=0):
        assert main(["serve", str(model), "--dry-run", "--json", *map(str, flags)]) == status
        return json.loads(capsys.readouterr().out)

    return printed


@pytest.fixture
def dry_run(printed):
    def dry_run(model, *flags):
        launch = printed(model, *flags)
        return shlex.join(launch["command"]), launch["env"]

    return dry_run
