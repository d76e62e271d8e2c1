"""Requests to Cloud Storage's JSON API: signed, tried again, and their failures typed."""

import functools
import logging
import os
import random
import time
from typing import IO, Any

import requests
import urllib3

from paxml_exps.storage import errors, retrying
from paxml_exps.storage.location import REQUESTS_AT_ONCE

_log = logging.getLogger(__name__)

EMULATOR = "STORAGE_EMULATOR_HOST"  # the variable that Google's own clients read
_SERVICE = "https://storage.googleapis.com"
_SCOPE = "https://www.googleapis.com/auth/devstorage.read_write"
_PASSING = (408, 429, 500, 502, 503, 504)
_TIMEOUTS = (5, 60)  # seconds to connect, and between two bytes
_SECONDS_TO_REACH = 5  # for a service that has never answered: this machine is probably offline
_SECONDS_TO_SAY = 10
_LONGEST_PAUSE = 4


def _signed_session() -> requests.Session:
    import google.auth
    from google.auth.transport.requests import AuthorizedSession

    try:
        # Left to renew a token, it would send a file again from where it stands: its end.
        return AuthorizedSession(google.auth.default([_SCOPE])[0], max_refresh_attempts=0)
    except google.auth.exceptions.DefaultCredentialsError:
        return requests.Session()  # which can read a public bucket


def _reason(answer: requests.Response) -> str:
    try:
        return f"{answer.status_code}: {' '.join(answer.json()['error']['message'].split())[:300]}"
    except (ValueError, KeyError, TypeError, AttributeError):
        return f"{answer.status_code}: {answer.reason}"


def _forbidden(place: object, why: object) -> errors.ForbiddenError:
    return errors.ForbiddenError(
        f"Access to {place} is denied ({why}). Run `gcloud auth application-default login`, or "
        "give this machine's service account the role Storage Object User on the bucket."
    )


class Service:
    def __init__(self, emulator: str | None) -> None:
        self._root = (emulator or _SERVICE).rstrip("/")
        self._session = requests.Session() if emulator else _signed_session()
        pool = requests.adapters.HTTPAdapter(pool_maxsize=8 * REQUESTS_AT_ONCE)
        self._session.mount(self._root, pool)
        # Reading the environment takes longer than the rest of a request, so do it once.
        found = self._session.merge_environment_settings(self._root, {}, None, None, None)
        self._session.proxies, self._session.verify = dict(found["proxies"]), found["verify"]
        self._session.trust_env = False
        root, proxies = requests.Request("GET", self._root).prepare(), self._session.proxies
        self._connections: Any = pool.get_connection_with_tls_context(
            root, found["verify"], proxies
        )
        pool.cert_verify(self._connections, self._root, found["verify"], None)
        self._route = pool.request_url(root, proxies).rstrip("/")  # a proxy may need all of it
        self._has_answered = False
        self._said_at = -float("inf")

    def _range(self, path: str, headers: dict[str, str]) -> requests.Response:
        """Straight from the session's connections, which takes half the CPU time.

        A run from a token store makes thousands of these a second.
        """
        session: Any = self._session
        url, signed = self._root + path, dict(headers)
        if hasattr(session, "credentials"):
            session.credentials.before_request(session._auth_request, "GET", url, signed)
        got = self._connections.urlopen(
            "GET",
            self._route + path,
            headers=signed,
            retries=False,
            assert_same_host=False,
            timeout=urllib3.Timeout(connect=_TIMEOUTS[0], read=_TIMEOUTS[1]),
        )
        answer = requests.Response()
        answer.status_code, answer.reason, answer._content = got.status, got.reason, got.data
        return answer

    def _once(self, method: str, path: str, place: object, **options: Any) -> Any:
        """The answer, or else why there is none."""
        from google.auth import exceptions

        try:
            if "Range" in options.get("headers", ()):
                return self._range(path, options["headers"])
            return self._session.request(method, self._root + path, timeout=_TIMEOUTS, **options)
        except (
            requests.RequestException,
            urllib3.exceptions.HTTPError,
            exceptions.TransportError,
        ) as problem:
            return f"no answer from {self._root}: {type(problem).__name__}"
        except exceptions.RefreshError as problem:
            if problem.retryable or isinstance(problem.__cause__, exceptions.TransportError):
                return "no access token"
            raise _forbidden(place, problem) from None

    def ask(
        self,
        method: str,
        path: str,
        place: object,
        *,
        data: bytes | IO[bytes] | None = None,
        **options: Any,
    ) -> requests.Response:
        """Returns a success, a 404 or a 416. `place` is what an error names."""
        began, pause = time.monotonic(), 0.2
        credentials = getattr(self._session, "credentials", None)
        while True:
            if data is not None and not isinstance(data, bytes):
                data.seek(0)
            answer = self._once(method, path, place, data=data, **options)
            if not isinstance(answer, str):
                self._has_answered = True
                if answer.status_code == 401 and credentials:  # once, with a new token
                    credentials.token, credentials = None, None
                    continue
                if answer.status_code not in _PASSING:
                    return self._judged(answer, place)
                answer = _reason(answer)
            now, most = time.monotonic(), retrying.seconds()
            if now - began >= (most if self._has_answered else min(most, _SECONDS_TO_REACH)):
                raise errors.UnavailableError.of(place, answer)
            if now - began > _SECONDS_TO_SAY and now - self._said_at > 6 * _SECONDS_TO_SAY:
                self._said_at = now
                _log.warning("%s is unavailable (%s). Still trying.", place, answer)
            time.sleep(pause * random.SystemRandom().uniform(0.5, 1))
            pause = min(2 * pause, _LONGEST_PAUSE)

    def _judged(self, answer: requests.Response, place: object) -> requests.Response:
        if answer.ok or answer.status_code in (404, 416):
            return answer
        if answer.status_code in (401, 403):
            raise _forbidden(place, _reason(answer))
        if answer.status_code == 412:
            raise errors.ConflictError(f"Someone else has written {place}.")
        raise errors.StorageError(f"Cloud Storage refuses {place} ({_reason(answer)}).")


@functools.cache
def _service(emulator: str | None, process: int) -> Service:
    return Service(emulator)


def service() -> Service:
    """A forked process must not share its parent's connections."""
    return _service(os.environ.get(EMULATOR), os.getpid())
