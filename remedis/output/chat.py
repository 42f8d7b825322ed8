"""Posting a notice to chats, mail and webhooks, through Apprise."""

from typing import Any

from remedis.core.errors import Failure
from remedis.core.text import printable
from remedis.framework.events import Notice
from remedis.toolkit.advice.notices import TrackedNotice

_CUT_NOTE = "\n... cut to fit this service's limit"
_TITLE_SEPARATOR = "\r\n"


def post(notice: Notice) -> None:
    """Post a notice to each of its URLs, and raise Failure if any has not taken it.

    After success, call a TrackedNotice's `on_posted`.
    """
    problems = []
    first_number = notice.number if isinstance(notice, TrackedNotice) else 1
    for number, url in enumerate(notice.urls, first_number):
        if problem := _post_to(url, notice):
            problems.append(f"could not post to --notify number {number} ({url.partition(':')[0]}): {problem}")
    if problems:
        raise Failure("; ".join(problems))
    if isinstance(notice, TrackedNotice):
        notice.on_posted()


def _post_to(url: str, notice: Notice) -> str | None:
    """Post a notice to one URL, cut to the service's limit. Return what went wrong, or None on success.

    Apprise's own error text is never returned, since it may quote the URL's token.
    """
    import apprise

    sender = apprise.Apprise(url)
    whole = "\n".join(map(printable, notice.lines)) or "Nothing to report."
    service: Any = sender[0]
    # Many services put the title in the body.
    body = _cut(whole, service.body_maxlen - len((notice.title + _TITLE_SEPARATOR).encode()))
    if service.secure_protocol in ("dingtalk", "wecombot"):
        return _post_to_robot(service, notice.title + _TITLE_SEPARATOR + body)
    sent = sender.notify(
        title=notice.title,
        body=whole if service.overflow_mode == apprise.OverflowMode.SPLIT else body,
        notify_type=apprise.NotifyType.FAILURE if notice.critical else apprise.NotifyType.INFO,
        body_format=apprise.NotifyFormat.TEXT,
    )
    return None if sent else "`apprise -vv -b test URL` shows why"


def _cut(text: str, limit: int) -> str:
    """Return the text as it is if it fits `limit` bytes, or else cut to fit, with a note that says so.

    The cut is at the end of a line where possible, since half a line could name another key.
    """
    raw = text.encode()
    if len(raw) <= limit:
        return text
    start = raw[: max(0, limit - len(_CUT_NOTE))].decode(errors="ignore")
    return (start.rpartition("\n")[0] or start) + _CUT_NOTE


def _post_to_robot(service: Any, text: str) -> str | None:
    """Post the text to a WeCom or DingTalk chat robot. Return what went wrong, or None on success.

    `service` is Apprise's plug-in for the URL. Apprise does not send the post, since it would miss a refusal:
    these services refuse with HTTP 200 and an errcode.
    """
    import requests

    message: dict[str, Any] = {"msgtype": "text", "text": {"content": text}}
    signature = {}
    if service.secure_protocol == "wecombot":
        address = service.api_url
    else:
        address = service.notify_url.format(token=service.token)
        message["at"] = {"atMobiles": service.targets, "isAtAll": False}
        if service.secret:
            signature["timestamp"], signature["sign"] = service.get_signature()
    try:
        response = requests.post(
            address, json=message, params=signature, verify=service.verify_certificate, timeout=service.request_timeout
        )
        if not response.ok:
            return f"it answered HTTP {response.status_code}"
        code = int(response.json()["errcode"])
    except (ValueError, KeyError, TypeError):
        return "its answer has no errcode, so the post is not confirmed"
    except requests.RequestException as error:
        return f"no answer ({type(error).__name__})"
    return f"it refused the post with errcode {code}" if code else None
