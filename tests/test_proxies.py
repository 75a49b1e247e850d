"""The proxy variables mean what Go's net/http documents."""

import pytest

from ipamd.config import proxies
from ipamd.errors import SettingsError

EC2 = "https://ec2.us-east-1.amazonaws.com"


@pytest.mark.parametrize(
    ("url", "no_proxy", "direct"),
    [
        (EC2, "", False),
        (EC2, "*", True),
        (EC2, "a.example, *", True),
        (EC2, "amazonaws.com", True),
        (EC2, ".amazonaws.com", True),
        (EC2, "*.amazonaws.com", True),
        (EC2, "EC2.us-east-1.AmazonAWS.com", True),
        (EC2, ".ec2.us-east-1.amazonaws.com", False),
        (EC2, "aws.com", False),
        (EC2, "amazonaws.com:443", True),
        (EC2, "amazonaws.com:80", False),
        (EC2, ":443,,/,[,10.0.0.0/33", False),
        (EC2, "0.0.0.0/0,::/0", False),
        ("https://172.20.0.1", "172.20.0.0/16", True),
        ("https://172.20.0.1", "172.20.9.9/16", True),
        ("https://172.20.0.1", "172.21.0.0/16,::/0", False),
        ("https://172.20.0.1", "172.20.0.1", True),
        ("https://172.20.0.1", "172.20.0.10,.0.1,172.20.*", False),
        ("https://172.20.0.1:6443", "172.20.0.1:6443", True),
        ("https://172.20.0.1:6443", "172.20.0.1:443", False),
        ("https://[fd00:20::1]", "fd00:20::/108", True),
        ("https://[fd00:20::1]", "FD00:0020:0::1", True),
        ("https://[fd00:20::1]", "[fd00:20::1]:443", True),
        ("https://[fd00:20::1]", "[fd00:20::1]:444,0.0.0.0/0", False),
        ("https://[::ffff:10.0.0.1]", "10.0.0.0/8", True),
        ("https://localhost:1", "", True),
        ("https://127.1.2.3", "", True),
        ("https://[::1]", "", True),
        # As people type it.
        ("https://172.20.0.1", '"localhost, 172.20.0.0/16"', True),
        ("https://172.20.0.1", "localhost\r\n172.20.0.0/16\r\n", True),
    ],
)
def test_no_proxy(url, no_proxy, direct):
    proxy = proxies.for_url(url, {"HTTPS_PROXY": "proxy:3128", "NO_PROXY": no_proxy})
    assert (proxy and proxy.url) == (None if direct else "http://proxy:3128")


def test_upper_case_wins_unless_it_is_empty_and_each_scheme_has_its_own_variable():
    given = {"HTTPS_PROXY": "a", "https_proxy": "b", "HTTP_PROXY": "", "http_proxy": "https://c/"}
    given |= {"NO_PROXY": "other.example", "no_proxy": "*", "ALL_PROXY": "d"}
    assert proxies.for_url(EC2, given).url == "http://a"
    assert proxies.for_url("http://x", given).url == "https://c"
    assert proxies.for_url(EC2, {"HTTP_PROXY": "a", "ALL_PROXY": "d"}) is None


def test_a_password_is_never_shown():
    proxy = proxies.for_url(EC2, {"https_proxy": "http://me:s3cret@proxy:3128"})
    assert str(proxy) == "the proxy http://proxy:3128 of https_proxy"
    assert "s3cret" not in repr(proxy)


@pytest.mark.parametrize(
    "text", ["socks5://me:s3cret@p", "me:s3cret@p:port", "me:1/s3cret@p", "http://", "a b", "a..b"]
)
def test_a_wrong_proxy_is_refused_only_where_it_would_be_used(text):
    with pytest.raises(SettingsError, match="HTTPS_PROXY is not the URL") as refusal:
        proxies.for_url(EC2, {"HTTPS_PROXY": text})
    assert "s3cret" not in str(refusal.value)
    assert proxies.for_url(EC2, {"HTTPS_PROXY": text, "NO_PROXY": "*"}) is None
