import os

import pytest

from potluck.node.access import is_within

pytestmark = pytest.mark.skipif(os.name == "nt", reason="Links need a privilege on Windows")

FILES = [
    "models/plain.gguf",
    "models/m-00001-of-00002.gguf",
    "models/blobs/abc",
    "models/leaky/config.json",
    "models-private/secret.gguf",
]
LINKS = {
    "models/snapshot/model.safetensors": "../blobs/abc",
    "models/out.gguf": "../models-private/secret.gguf",
    "models/dangling.gguf": "../models-private/absent.gguf",
    "models/m-00002-of-00002.gguf": "../models-private/secret.gguf",
    "models/leaky/named-by-the-index.bin": "../../models-private/secret.gguf",
    "models/pooled/1_Pooling": "../../models-private",
    "models/door": "../models-private",
    "models/loop": "loop",
    "models-private/back": "../models",
    "alias": "models",
}


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    root = tmp_path_factory.mktemp("paths")
    for name in [*FILES, *LINKS]:
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).symlink_to(LINKS[name]) if name in LINKS else (root / name).touch()
    return root


@pytest.mark.parametrize("name", ["plain.gguf", "absent.gguf", "snapshot", "loop"])
def test_a_path_inside_is_allowed_by_either_name_of_the_folder(root, name):
    for folder in "models", "alias":
        assert is_within(root / folder / name, [root / "alias"])


@pytest.mark.parametrize(
    "name",
    [
        "models-private/secret.gguf",
        "models-private/back/plain.gguf",
        "models/../models-private/secret.gguf",
        "models/../models-private/../models/plain.gguf",
        "models/out.gguf",
        "models/dangling.gguf",
        "models/m-00001-of-00002.gguf",
        "models/leaky",
        "models/pooled",
        "models/door/secret.gguf",
        "models/door/back/plain.gguf",
    ],
)
def test_no_way_leads_outside(root, name):
    assert not is_within(root / name, [root / "models"])
