"""Posts to chat services, with a local web server in the place of each."""

import pytest
from apprise.plugins.dingtalk import NotifyDingTalk
from apprise.plugins.wecombot import NotifyWeComBot

from tests.support.cli import remedis
from tests.support.webhook import webhook

pytestmark = [pytest.mark.any_server]

ROBOTS = {
    "wecombot://t0ken": NotifyWeComBot,
    "dingtalk://t0ken": NotifyDingTalk,
    "dingtalk://s1gn@t0ken": NotifyDingTalk,
}


@pytest.fixture
def notify(server, monkeypatch):
    def run(url, answer):
        with webhook(answer=answer) as (local, posts):
            monkeypatch.setattr(ROBOTS[url], "notify_url", local.replace("json://", "http://"))
            return remedis("bigkeys", "--url", server.url, "--min-size", 0, "--notify", url), posts

    return run


@pytest.mark.parametrize("url", ROBOTS)
@pytest.mark.parametrize("errcode", [0, 93000])
def test_an_errcode_under_http_200_is_a_failure(notify, url, errcode):
    outcome, (post,) = notify(url, {"errcode": errcode, "errmsg": "about t0ken"})
    assert post["text"]["content"].startswith("Big keys")
    assert (outcome.code, "errcode 93000" in outcome.text) == ((1, True) if errcode else (0, False))
    assert "t0ken" not in outcome.text


def test_a_long_post_is_cut_to_the_limit_in_bytes_and_says_so(notify, db):
    db.mset({f"{number}:" + "订单" * 50: 1 for number in range(10)})
    outcome, (post,) = notify("wecombot://t0ken", {"errcode": 0})
    text = post["text"]["content"]
    assert outcome.code == 0
    assert text.endswith("limit")
    assert 1500 < len(text.encode()) <= 2048
