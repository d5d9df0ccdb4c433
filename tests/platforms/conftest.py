import pytest

from tests.platforms.mixed import Whole
from tests.support import real_models


@pytest.fixture(scope="session")
def whole():
    return Whole(real_models.gguf_path("135M", "F16"))
