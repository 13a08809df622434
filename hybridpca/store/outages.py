"""Which failures pass by themselves, and how to wait for that."""

import logging
import threading
from collections.abc import Callable
from typing import Any

from hybridpca.errors import HybridPCAError

log = logging.getLogger(__name__)

# Conflict with another conditional write, and too many requests.
_PASSING_STATUS = (409, 429)


def is_outage(error: BaseException | None) -> bool:
    """Whether a server was out of reach or unwell, rather than the request wrong."""
    if error is None or isinstance(error, HybridPCAError):
        return error is not None and error.passing
    from aiohttp import ClientConnectionError, ClientPayloadError
    from botocore import exceptions as boto

    if isinstance(error, boto.ClientError):
        status = error.response.get("ResponseMetadata", {}).get("HTTPStatusCode", 0)
        return bool(status >= 500 and status != 501) or status in _PASSING_STATUS
    broken = (boto.ConnectionError, boto.HTTPClientError, boto.IncompleteReadError)
    unreached = (ConnectionError, TimeoutError, ClientConnectionError, ClientPayloadError)
    return isinstance(error, broken + unreached) or is_outage(error.__cause__)


def patiently[Result](action: Callable[[], Result], give_up: threading.Event) -> Result:
    """`action`, tried again with back-off for as long as an outage lasts, or until `give_up` is set."""
    # Not at the top, since programs that only load snapshots never wait.
    import tenacity

    retrying = tenacity.Retrying(
        sleep=tenacity.sleep_using_event(give_up),
        stop=tenacity.stop_when_event_set(give_up),
        wait=tenacity.wait_exponential(0.1, max=10) + tenacity.wait_random(0, 0.1),
        retry=tenacity.retry_if_exception(is_outage),
        before_sleep=_report,
        reraise=True,
    )
    return retrying(action)


def _report(attempt: Any) -> None:
    # Ever more seldom, so that a long outage does not flood the log.
    if attempt.attempt_number.bit_count() == 1 and attempt.outcome is not None:
        log.warning("Trying again after: %s", attempt.outcome.exception())
