import pytest

from edgefer.utils.urls import redact_url


@pytest.mark.parametrize(
    "url",
    ["rtsp://nurse:s3@c/ret@cam/live", "rtsp://cam/live?user=a&token=s3cret", "rtsp://cam/user=a_password=s3cret_ch=1"],
)
def test_redaction_removes_passwords_and_keeps_the_host(url):
    assert "s3" not in redact_url(url)
    assert redact_url(url).startswith("rtsp://cam/")
