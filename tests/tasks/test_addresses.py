import pytest

from kiln.tasks.addresses import without_secrets


@pytest.mark.parametrize("url", ["u:secret@host/db", "u:se/cr@et?@host/db", "host/db?user=u&password=secret"])
def test_no_login_is_shown(url):
    assert without_secrets(f"cannot use postgresql://{url} now") == "cannot use postgresql://host/db now"
