"""The server of Prefect's active profile. Read here, since Prefect fixes its settings once it is imported."""

import os
import tomllib
from pathlib import Path

from kiln.core.errors import InputError
from kiln.core.secrets import keep_secret

_LOGINS = ("PREFECT_API_KEY", "PREFECT_API_AUTH_STRING")


def profile_api() -> str | None:
    """The profile's server, if it is logged in or asked for by name: `prefect server start` leaves one unasked."""
    default = Path(os.environ.get("PREFECT_HOME") or "~/.prefect") / "profiles.toml"
    path = Path(os.environ.get("PREFECT_PROFILES_PATH") or default).expanduser()
    try:
        stored = tomllib.loads(path.read_text())
    except OSError:
        return None
    except ValueError:
        raise InputError(f"{path} is not valid TOML, so Prefect's server is unknown. Mend it, or remove it.") from None
    named = os.environ.get("PREFECT_PROFILE")
    profile = stored.get("profiles", {}).get(named or stored.get("active"), {})
    logins = {name: str(profile[name]) for name in _LOGINS if profile.get(name)}
    for name, value in logins.items():
        keep_secret(name, value)
    return profile.get("PREFECT_API_URL") if logins or named else None
