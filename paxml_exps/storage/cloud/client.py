"""Google's client for Cloud Storage, with our patience and our errors.

Importing it takes a quarter of a second, so that waits until a bucket is asked for something.
"""

import base64
import copy
import dataclasses
import email.utils
import functools
import io
import os
import threading
import warnings
from collections.abc import Callable, Iterator, Sequence
from typing import IO, Any, NoReturn, Protocol, TypeVar

import requests
import urllib3

from paxml_exps.storage import errors, retrying
from paxml_exps.storage.cloud import credentials
from paxml_exps.storage.location import REQUESTS_AT_ONCE, Stat

with warnings.catch_warnings():
    warnings.simplefilter("ignore", FutureWarning)  # that Python 3.10 is old
    from google.api_core import exceptions
    from google.api_core.page_iterator import Page
    from google.api_core.retry import Retry
    from google.auth import exceptions as auth_exceptions
    from google.auth.credentials import AnonymousCredentials
    from google.auth.transport.requests import AuthorizedSession, Request
    from google.cloud.storage import Blob, Client
    from google.cloud.storage.exceptions import DataCorruption, InvalidResponse


EMULATOR = "STORAGE_EMULATOR_HOST"  # the variable that Google's own clients read
_SERVICE = "https://storage.googleapis.com"
_PASSING = (408, 429, 500, 502, 503, 504)
_NO_ANSWER = (
    ConnectionError,
    requests.RequestException,
    urllib3.exceptions.HTTPError,
    auth_exceptions.TransportError,
)
_SECONDS_TO_CONNECT = 5  # and to send a piece
_PIECE = 64 << 10
_CHUNK = 16 << 20  # of a resumable upload, which the library uses for more than 8 MiB
_LISTED = "items(name,size,generation,updated,crc32c,contentEncoding),prefixes,nextPageToken"

_Result = TypeVar("_Result")


class Place(Protocol):
    """Names an object or a folder in a bucket."""

    @property
    def bucket(self) -> str: ...

    @property
    def key(self) -> str: ...

    @property
    def prefix(self) -> str: ...

    @property
    def resource(self) -> str: ...


@dataclasses.dataclass(frozen=True)
class StoredObject:
    """Describes an object as it is stored, which may be gzipped."""

    key: str
    stat: Stat
    is_gzipped: bool


class _Adapter(requests.adapters.HTTPAdapter):
    """Notes the service's clock, which the library does not pass on."""

    def __init__(self) -> None:
        super().__init__(pool_maxsize=8 * REQUESTS_AT_ONCE)
        self.has_answered, self.last_answer = False, threading.local()

    def send(self, request: Any, *arguments: Any, **options: Any) -> requests.Response:
        if isinstance(request.body, bytes) and len(request.body) > _PIECE:
            # A socket's timeout is for a whole write, which a slow line would never finish.
            whole, request = memoryview(request.body), copy.copy(request)
            request.body = [whole[at : at + _PIECE] for at in range(0, len(whole), _PIECE)]
        answer = super().send(request, *arguments, **options)
        self.has_answered, self.last_answer.date = True, answer.headers.get("Date")
        return answer


class _EachRequest(Retry):
    """Has the library repeat one request of an upload, so that the upload resumes there."""

    def __init__(self, persist: Callable[[Callable[[], object]], object]) -> None:
        super().__init__()
        self._persist = persist

    def __call__(self, request: Callable[[], object], on_error: None = None) -> object:
        return functools.partial(self._persist, request)


def _answer_in(problem: Exception) -> requests.Response | None:
    is_an_answer = isinstance(problem, exceptions.GoogleAPICallError | InvalidResponse)
    return getattr(problem, "response", None) if is_an_answer else None


def _reason(answer: requests.Response) -> str:
    try:
        return f"{answer.status_code}: {' '.join(answer.json()['error']['message'].split())[:300]}"
    except (ValueError, KeyError, TypeError, AttributeError, *_NO_ANSWER):
        return f"{answer.status_code}: {answer.reason}"


def _why_it_may_pass(problem: Exception) -> str | None:
    """Returns the cause of a passing failure, or None if the same request would fail again."""
    if (answer := _answer_in(problem)) is not None:
        return _reason(answer) if answer.status_code in _PASSING else None
    if isinstance(problem, _NO_ANSWER):
        return f"no answer: {type(problem).__name__}"
    if isinstance(problem, auth_exceptions.RefreshError):
        is_cut_off = isinstance(problem.__cause__, auth_exceptions.TransportError)
        return "no access token" if problem.retryable or is_cut_off else None
    return None


def _why_to_begin_again(problem: Exception) -> str | None:
    """Works as `_why_it_may_pass`, and also knows the failures that spoil a whole transfer."""
    answer = _answer_in(problem)
    said = "" if answer is None else _reason(answer)
    if isinstance(problem, DataCorruption) or (said.startswith("400") and "match calc" in said):
        return "bytes were changed on their way"
    if answer is not None and answer.status_code in (308, 404, 410) and "upload_id=" in answer.url:
        return "the upload was lost"
    if isinstance(problem, ValueError) and "stream is in unexpected state" in str(problem):
        return "a part of the upload was lost"  # the library cannot go on within a chunk
    return _why_it_may_pass(problem)


def _refuse(problem: Exception, place: object) -> NoReturn:
    answer = _answer_in(problem)
    status, said = (401, str(problem)) if answer is None else (answer.status_code, _reason(answer))
    if status in (401, 403):
        raise errors.ForbiddenError(
            f"Access to {place} is denied ({said}). Run `gcloud auth application-default login`, "
            "or give this machine's service account the role Storage Object User on the bucket."
        ) from None
    if status == 404:
        raise errors.MissingError(f"{place} does not exist.") from None
    if status == 412:
        raise errors.ConflictError(f"Someone else has written {place}.") from None
    raise errors.StorageError(f"Cloud Storage refuses {place} ({said}).") from None


def _timeouts() -> tuple[float, float]:
    return _SECONDS_TO_CONNECT, retrying.seconds_of_silence()


def _once() -> dict[str, object]:
    """Returns the options of a call that `Service._ask` repeats."""
    return {"retry": None, "timeout": _timeouts()}


class Service:
    """Every status 404 is a MissingError here, whether the object is missing or its bucket."""

    def __init__(self, emulator: str | None) -> None:
        self._root = (emulator or _SERVICE).rstrip("/")
        self._credentials = None if emulator else credentials.find(Client.SCOPE)
        self._adapter, self._ask_for_token = _Adapter(), Request()
        session = requests.Session()
        if self._credentials:
            session = AuthorizedSession(self._credentials, auth_request=self._ask_for_token)
        session.mount(self._root, self._adapter)
        # Reading the environment takes longer than the rest of a request, so do it once.
        found = session.merge_environment_settings(self._root, {}, None, None, None)
        session.proxies, session.verify = dict(found["proxies"]), found["verify"]
        session.trust_env = False
        # The session signs. Given a VM's credentials, the client would ask its server at once.
        self._client = Client(
            None, AnonymousCredentials(), session, client_options={"api_endpoint": self._root}
        )
        # For traces, a thread would ask for the metadata of every bucket, which our role denies.
        self._client._bucket_metadata_cache = None
        root = requests.Request("GET", self._root).prepare()
        self._connections: Any = self._adapter.get_connection_with_tls_context(
            root, found["verify"], session.proxies
        )
        self._adapter.cert_verify(self._connections, self._root, found["verify"], None)
        self._route = self._adapter.request_url(root, session.proxies).rstrip("/")  # for a proxy

    def _persist(
        self, place: object, why: Callable[[Exception], str | None], request: Callable[[], _Result]
    ) -> _Result:
        return retrying.persist(place, request, why, lambda: self._adapter.has_answered)

    def _ask(self, place: object, request: Callable[[], _Result]) -> _Result:
        try:
            return self._persist(place, _why_to_begin_again, request)
        except (exceptions.GoogleAPICallError, auth_exceptions.GoogleAuthError) as problem:
            _refuse(problem, place)

    def _blob(self, place: Place) -> Blob:
        if not place.key:
            raise errors.MissingError(f"{place} is a bucket, and no file in one.")
        return self._client.bucket(place.bucket).blob(place.key, _CHUNK)

    def _items(self, blobs: Sequence[Blob]) -> list[StoredObject]:
        """Describes the blobs of this thread's last answer, whose date gives their age."""
        now = email.utils.parsedate_to_datetime(self._adapter.last_answer.date)

        def item(blob: Blob) -> StoredObject:
            age = max((now - blob.updated).total_seconds(), 0)
            crc32c = int.from_bytes(base64.b64decode(blob.crc32c), "big") if blob.crc32c else None
            stat = Stat(blob.size, str(blob.generation), age, crc32c)
            return StoredObject(blob.name, stat, blob.content_encoding == "gzip")

        return [*map(item, blobs)]

    def describe(self, place: Place) -> StoredObject:
        blob = self._blob(place)
        self._ask(place, lambda: blob.reload(**_once()))
        return self._items([blob])[0]

    def pages(
        self, place: Place, delimiter: str | None = None, size: int | None = None
    ) -> Iterator[tuple[list[StoredObject], Sequence[str]]]:
        """Yields the objects and the prefixes in a folder, a page at a time."""
        query = {"prefix": place.prefix, "delimiter": delimiter, "page_size": size}

        def page_at(token: str | None) -> tuple[Page, str | None]:
            listing = self._client.list_blobs(
                place.bucket, page_token=token, fields=_LISTED, **query, **_once()
            )
            return next(listing.pages), listing.next_page_token

        token = None
        while True:
            page, token = self._ask(place, functools.partial(page_at, token))
            yield self._items(list(page)), page.prefixes
            if not token:
                return

    def download(self, place: Place, file: IO[bytes], if_version: str | None = None) -> bool:
        """Writes the stored bytes, whose checksum is verified. Returns whether they are gzipped."""

        def whole() -> bool:
            file.seek(0)
            file.truncate()
            blob = self._blob(place)
            blob.chunk_size = None  # chunks would not be verified
            version = if_version and int(if_version)
            blob.download_to_file(file, raw_download=True, if_generation_match=version, **_once())
            return blob.content_encoding == "gzip"

        return self._ask(place, whole)

    def _open_range(self, path: str, wanted: str) -> urllib3.HTTPResponse:
        headers = {"Range": wanted, "Accept-Encoding": "gzip"}
        if self._credentials:
            self._credentials.before_request(self._ask_for_token, "GET", self._root + path, headers)
        connect, read = _timeouts()
        return self._connections.urlopen(
            "GET",
            self._route + path,
            headers=headers,
            retries=False,
            assert_same_host=False,
            timeout=urllib3.Timeout(connect=connect, read=read),
            preload_content=False,
        )

    def _range(self, place: Place, start: int, length: int | None) -> bytes | None:
        """Uses the library's connections directly, which takes under half of its CPU time.

        A run from a token store makes thousands of these requests a second.
        """
        path = f"/download/storage/v1{place.resource}?alt=media"
        wanted = f"bytes={start}-{'' if length is None else start + length - 1}"
        got = self._open_range(path, wanted)
        if got.status == 401 and self._credentials:
            got.drain_conn()
            self._credentials.refresh(self._ask_for_token)
            got = self._open_range(path, wanted)
        self._adapter.has_answered = True
        if got.status not in (200, 206, 416):
            answer = requests.Response()
            answer.status_code, answer.reason = got.status, got.reason or ""
            answer.url, answer._content = path, got.data
            raise exceptions.from_http_status(got.status, "", response=answer)
        if got.status == 416:  # beyond the stored bytes, which may unpack to more
            got.drain_conn()
            return None if self.describe(place).is_gzipped else b""
        if "gzip" in map(got.headers.get, ("Content-Encoding", "x-goog-stored-content-encoding")):
            got.close()  # the whole object may follow
            got.release_conn()
            return None
        return got.read() if got.status == 206 else got.read()[start:][:length]

    def read(self, place: Place, start: int, length: int | None) -> bytes | None:
        """Returns None if the object comes gzipped."""
        if place.key and (start or length):
            return self._ask(place, lambda: self._range(place, start, length))
        is_gzipped = self.download(place, content := io.BytesIO())
        return None if is_gzipped else content.getvalue()

    def upload(self, place: Place, file: IO[bytes], if_version: str | None) -> str:
        """Sends the whole file with its checksum, and returns the object's version."""
        blob, size = self._blob(place), file.seek(0, io.SEEK_END)
        send = functools.partial(
            blob.upload_from_file,
            file,
            rewind=True,
            size=size,
            checksum="crc32c",
            if_generation_match=if_version and int(if_version),
            retry=_EachRequest(functools.partial(self._persist, place, _why_it_may_pass)),
            timeout=_timeouts(),
        )
        self._ask(place, send)
        return str(blob.generation)

    def join(self, place: Place, version: str, addition: Place) -> None:
        """Puts another object's bytes behind those of that version."""
        joined, parts = self._blob(place), [self._blob(place), self._blob(addition)]
        joined.content_type = "application/octet-stream"
        self._ask(place, lambda: joined.compose(parts, if_generation_match=int(version), **_once()))

    def copy(self, source: Place, target: Place) -> None:
        """Copies within the service. A large object may take several requests."""
        rewrite = functools.partial(self._blob(target).rewrite, self._blob(source), **_once())
        token = None
        while token := self._ask(source, functools.partial(rewrite, token))[0]:
            pass

    def delete(self, place: Place) -> None:
        self._ask(place, lambda: self._blob(place).delete(**_once()))


@functools.cache
def _service(emulator: str | None, process: int) -> Service:
    return Service(emulator)


def service() -> Service:
    """A forked process must not share its parent's connections."""
    return _service(os.environ.get(EMULATOR), os.getpid())
