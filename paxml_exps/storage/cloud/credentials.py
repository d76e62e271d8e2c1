"""Finding Google's application default credentials, without waiting for a server."""

import json
import os
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import TYPE_CHECKING

from paxml_exps.storage.errors import ForbiddenError

if TYPE_CHECKING:
    from google.auth.credentials import Credentials

VARIABLE = "GOOGLE_APPLICATION_CREDENTIALS"
# It marks a NO_GCE_CHECK that we set for TensorFlow, and that is not the user's wish.
CHECK_OFF_BY_US = "_PAXML_EXPS_NO_GCE_CHECK"
_MACHINE = Path("/sys/class/dmi/id/product_name")
# A sandboxed container hides its machine, and a user may name a server of their own.
_SIGNS_OF_A_SERVER = (
    "GCE_METADATA_HOST",
    "GCE_METADATA_ROOT",
    "KUBERNETES_SERVICE_HOST",
    "K_SERVICE",
    "CLOUD_RUN_JOB",
)
# What google_auth_provider.cc accepts, both in TensorStore and in TensorFlow.
_KNOWN_TO_EVERY_CLIENT = ("authorized_user", "service_account")
_LOG_IN = "`gcloud auth application-default login`"


def _file() -> Path | None:
    if given := os.environ.get(VARIABLE):
        return Path(given)
    usual = Path(os.environ.get("APPDATA", "") if os.name == "nt" else "~/.config", "gcloud")
    folder = os.environ.get("CLOUDSDK_CONFIG") or os.path.expanduser(usual)
    file = Path(folder, "application_default_credentials.json")
    return file if os.path.isfile(file) else None


def _unreadable(file: Path) -> ForbiddenError:
    fix = f"Mend or unset {VARIABLE}" if os.environ.get(VARIABLE) else f"Run {_LOG_IN}"
    return ForbiddenError(f"Cannot read Google's credentials from {file}. {fix}.")


def _is_googles_machine() -> bool:
    try:
        return _MACHINE.read_text().startswith("Google")
    except OSError:
        return False


def may_have_metadata_server() -> bool:
    """Returns False on a laptop, where asking for that server would stall."""
    return _is_googles_machine() or any(map(os.environ.get, _SIGNS_OF_A_SERVER))


def _from_file(file: Path, scopes: Sequence[str]) -> "Credentials":
    """`google.auth.default` would also look for a project, for which it starts gcloud."""
    import google.auth.credentials

    try:
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DeprecationWarning)  # about files from strangers
            found = google.auth.load_credentials_from_file(str(file))[0]
    except (google.auth.exceptions.GoogleAuthError, OSError, ValueError, AttributeError):
        raise _unreadable(file) from None
    return google.auth.credentials.with_scopes_if_required(found, scopes)


def find(scopes: Sequence[str]) -> "Credentials | None":
    """Returns None if there are none. A public bucket can still be read then."""
    import google.auth

    if file := _file():
        return _from_file(file, scopes)
    is_off = os.environ.get("NO_GCE_CHECK", "").lower() == "true"
    if (is_off and CHECK_OFF_BY_US not in os.environ) or not may_have_metadata_server():
        return None
    if _is_googles_machine():
        from google.auth import compute_engine

        return compute_engine.Credentials(scopes=scopes)
    try:
        return google.auth.default(scopes)[0]
    except google.auth.exceptions.DefaultCredentialsError:
        return None


def require_known_to_every_client(place: object) -> None:
    """TensorStore and TensorFlow pass over other credentials, and go on as someone else."""
    if (file := _file()) is None:
        return
    try:
        kind = json.loads(file.read_bytes())["type"]
    except (OSError, ValueError, KeyError, TypeError):
        raise _unreadable(file) from None
    if kind not in _KNOWN_TO_EVERY_CLIENT:
        without = f"Unset {VARIABLE}" if os.environ.get(VARIABLE) else "Remove that file"
        raise ForbiddenError(
            f"{file} holds credentials of the type {kind}, with which TensorStore and TensorFlow "
            f"cannot reach {place}. {without}, and use the service account of a cloud VM, a "
            f"service account's key file, or {_LOG_IN} without impersonation."
        )
