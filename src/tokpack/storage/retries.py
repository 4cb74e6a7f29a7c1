"""Call the Hub: wait out its limits and outages, and then name the true cause of a failure.

`huggingface_hub` retries only some of its calls, and which depends on its version. Its HTTP library
does too, so errors are told apart by what they hold and by the names of their classes. `hf_xet`,
which sends large files, raises built-in errors that tell what happened only in words.
"""

import mmap
import os
import re
import struct
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, TypeVar

from tokpack.core.errors import TokpackError, first_line, printable, warn

T = TypeVar("T")
WAIT_VARIABLE = "TOKPACK_HUB_WAIT"
# The Hub counts commits by the hour.
_LIMIT_SECONDS, _OUTAGE_SECONDS = 65 * 60, 5 * 60
_FIRST_PAUSE, _LONGEST_PAUSE = 0.25, 30
_TIMEOUT_SECONDS = 60
_LIMITED = 429
_TRANSIENT = (408, _LIMITED, 500, 502, 503, 504)
_UNREACHABLE = {"ConnectError", "ConnectTimeout", "ProxyError", "MaxRetryError"}
# The client parses some error pages as JSON before it looks at their status.
_BROKEN = {
    *("TransportError", "Timeout", "TimeoutError", "ChunkedEncodingError", "ProtocolError"),
    *("ShortAnswer", "JSONDecodeError"),
}
_XET_ANSWER = re.compile(r"HTTP status (?:client|server) error \((\d{3}) ?([^)]*)\)")
_XET_BROKEN = re.compile(r"Network error: |error sending request for url")
# Forked workers share this memory with the process that draws the progress line. Other workers log.
_WAIT = struct.Struct("<d120s")
_IS_DRAWN = _WAIT.size
_shared = mmap.mmap(-1, _WAIT.size + 1)


class ShortAnswer(OSError):
    """The Hub sent other bytes than those that were asked for."""


def request(method: str, url: str, token: Any, headers: Any = None, **arguments: Any) -> Any:
    """Send one request with the client's session, so that its proxies and offline mode apply."""
    from huggingface_hub import utils

    client: Any = utils
    headers = client.build_hf_headers(token=token, library_name="tokpack") | (headers or {})
    timeout = max(_TIMEOUT_SECONDS, int(os.environ.get("HF_HUB_DOWNLOAD_TIMEOUT") or 0))
    response = client.get_session().request(
        method, url, headers=headers, timeout=timeout, **arguments
    )
    client.hf_raise_for_status(response)
    return response


def with_retries(call: Callable[[], T], is_first: bool = False) -> T:
    """Repeat `call` while its failure is transient. A job's first call does not wait for a network."""
    pause, since = _FIRST_PAUSE, None
    while True:
        try:
            return call()
        except TokpackError:
            raise
        except Exception as error:  # The client and its HTTP library share no error type.
            if not _is_transient(error) or (is_first and _kinds(error) & _UNREACHABLE):
                raise
            since = since or time.monotonic()
            seconds, longest = max(_asked_wait(error), pause), _longest_wait(error)
            if time.monotonic() - since + seconds > longest:
                raise
            note = f"tokpack gives up after {duration(longest)}."
            cause = "the Hub's rate limit" if status_of(error) == _LIMITED else _problem(error)
        wait(seconds, cause, note)
        pause = min(2 * pause, _LONGEST_PAUSE)


def status_of(error: BaseException) -> int | None:
    if (response := _response(error)) is not None:
        return response.status_code
    return int(answer[1]) if (answer := _xet_answer(error)) else None


def explained(error: BaseException, otherwise: str = "") -> str:
    """An error's cause and remedy. `otherwise` is the remedy for a mistake in what was asked."""
    status, kinds = status_of(error), _kinds(error)
    longer = (
        f"To wait longer than {duration(_longest_wait(error))}, set {WAIT_VARIABLE} in seconds."
    )
    if "GatedRepoError" in kinds:
        remedy = "Accept its terms on its page"
        remedy += ", and run `hf auth login`." if status == 401 else ", or wait for its owner."
    elif "RepositoryNotFoundError" in kinds:
        remedy = "Check the name, and run `hf auth login` if it is private."
    elif status == 401:
        remedy = "The token was not accepted: run `hf auth login`, or fix HF_TOKEN."
    elif status == 403:
        remedy = otherwise or "Check what your token and your account are allowed."
    elif status == _LIMITED:
        asked = _asked_wait(error)
        remedy = (
            f"That is its rate limit: try again {f'in {duration(asked)}' if asked else 'later'}."
        )
        response = _response(error)
        is_anonymous = response is not None and "authorization" not in response.request.headers
        remedy += f"{' A token raises the limit.' if is_anonymous else ''} {longer}"
    elif status is None and kinds & _UNREACHABLE:
        remedy = "Check the connection."
    elif _is_transient(error):
        remedy = f"Try again later. {longer}"
    else:
        remedy = otherwise
    return f"{_problem(error)}. {remedy}".rstrip()


@contextmanager
def explaining(what: str, otherwise: str = "") -> Iterator[None]:
    try:
        yield
    except TokpackError:
        raise
    except Exception as error:
        raise TokpackError(f"{what}: {explained(error, otherwise)}") from error


def _problem(error: BaseException) -> str:
    """An error's cause, without the status and request id before it."""
    response, kinds = _response(error), _kinds(error)
    if response is None:
        if answer := _xet_answer(error):
            return f"the Hub answered {answer[1]}, {answer[2]}"
        if broken := _broken_connection(error):
            return f"the connection to the Hub failed ({first_line(broken)})"
        cause = error.__cause__ if isinstance(error, RuntimeError) else None
        return first_line(Exception(" ".join(str(cause or error).splitlines()[:2]) or repr(error)))
    if "RevisionNotFoundError" in kinds:
        return "there is no such revision"
    said = first_line(Exception(_message(error) or "with no reason"))
    if "GatedRepoError" in kinds:
        return f"it is gated ({said})"
    if "RepositoryNotFoundError" in kinds:
        return "there is no such repository, or it is private"
    return f"the Hub answered {response.status_code}, {said}"


def _message(error: BaseException) -> str:
    messages = (getattr(cause, "server_message", None) for cause in _chain(error))
    response = _response(error)
    reason = getattr(response, "reason_phrase", None) or getattr(response, "reason", "")
    return " ".join(next(filter(None, messages), reason or "").split())


def _is_transient(error: BaseException) -> bool:
    if (status := status_of(error)) is not None:
        # An allowance of bytes is not renewed within any wait of ours.
        return status in _TRANSIENT and "EgressLimitError" not in _kinds(error)
    return _broken_connection(error) is not None


def _broken_connection(error: BaseException) -> BaseException | None:
    for cause in _chain(error):
        if _names(cause) & (_BROKEN | _UNREACHABLE) or _XET_BROKEN.search(str(cause)):
            return cause
    return None


def _xet_answer(error: BaseException) -> re.Match[str] | None:
    return next(filter(None, (_XET_ANSWER.search(str(cause)) for cause in _chain(error))), None)


def _asked_wait(error: BaseException) -> float:
    if (response := _response(error)) is None:
        return 0
    # Every answer has this header. It is the reason only if nothing remains of its quota.
    if quota := re.search(r"\br=0\s*;\s*t=(\d+)", response.headers.get("RateLimit", "")):
        return int(quota[1]) + 1
    if (seconds := response.headers.get("Retry-After", "")).isdecimal():
        return int(seconds)
    # The limit on commits is told only in words.
    words = re.search(
        r"retry this action in (?:about )?(\d+) (second|minute|hour)", _message(error)
    )
    return int(words[1]) * {"second": 1, "minute": 60, "hour": 3600}[words[2]] if words else 0


def _longest_wait(error: BaseException) -> float:
    if not (setting := os.environ.get(WAIT_VARIABLE)):
        return _LIMIT_SECONDS if status_of(error) == _LIMITED else _OUTAGE_SECONDS
    if not setting.isdecimal():
        raise TokpackError(f"{WAIT_VARIABLE} is {setting!r}. Set it to a whole number of seconds.")
    return int(setting)


def _chain(error: BaseException | None) -> Iterator[BaseException]:
    """An error and its causes. The client wraps the Hub's answer, and `requests` the socket's."""
    while error is not None:
        yield error
        held = next((value for value in error.args if isinstance(value, BaseException)), None)
        error = error.__cause__ or held


def _response(error: BaseException) -> Any:
    responses = (getattr(cause, "response", None) for cause in _chain(error))
    return next((response for response in responses if response is not None), None)


def _names(error: BaseException) -> set[str]:
    return {kind.__name__ for kind in type(error).__mro__}


def _kinds(error: BaseException) -> set[str]:
    return {name for cause in _chain(error) for name in _names(cause)}


def wait(seconds: float, cause: str, note: str) -> None:
    """Sleep, and say why on the progress line if one is live, or otherwise in the log."""
    is_first = not current_wait()
    _WAIT.pack_into(_shared, 0, time.time() + seconds, cause.encode(errors="replace"))
    if is_first and not _shared[_IS_DRAWN]:
        warn(f"Waiting {duration(seconds)}: {cause}. {note}")
    time.sleep(seconds)


def current_wait() -> str:
    until, cause = _WAIT.unpack_from(_shared)
    if (left := until - time.time()) <= 0:
        return ""
    return printable(f"waiting {duration(left)}: {cause.decode(errors='ignore').rstrip(chr(0))}")


@contextmanager
def drawing_waits(is_drawn: bool) -> Iterator[None]:
    _shared[_IS_DRAWN] = is_drawn
    try:
        yield
    finally:
        _shared[_IS_DRAWN] = False


def duration(seconds: float) -> str:
    return f"{seconds / 60:.0f} min" if seconds >= 120 else f"{max(seconds, 1):.0f} s"
