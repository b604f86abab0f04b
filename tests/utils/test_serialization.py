from pathlib import Path

import pytest

from edgefer.errors import InputError, OutputError
from edgefer.utils.serialization import check_format_version, decode_format_version

PATH = Path("state.json")


@pytest.mark.parametrize("version", [0, 3, -1, "1", None])
def test_unsupported_format_version_is_rejected(version):
    with pytest.raises(InputError, match=f"state.json has format version {version}, .* 1 to 2. Upgrade"):
        check_format_version(PATH, version, 2)


def test_version_range_is_inclusive_and_error_type_is_configurable():
    for version in (0, 1, 2):
        check_format_version(PATH, version, 2, oldest_version=0)
    with pytest.raises(OutputError):
        check_format_version(PATH, 3, 2, error_type=OutputError)


def test_format_version_is_decoded_despite_unknown_keys():
    assert decode_format_version(b'{"future": [], "format_version": 7}') == 7
