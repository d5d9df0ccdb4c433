import shutil

import pytest

from potluck.core.errors import InvalidRequestError, ModelNotFoundError
from potluck.models.projectors import projector_file
from tests.models.convert.families import random_model, save
from tests.support.libraries import pull, random_projector, tensors_in
from tests.support.real_models import convert_projector


@pytest.fixture
def folder(originals, tmp_path):
    folder = shutil.copytree(originals.gguf.parent, tmp_path / "seeing")
    shutil.copy(originals.gguf, folder / "tiny-Q8_0.gguf")
    random_projector(folder / "mmproj-F16.gguf")
    return folder


@pytest.mark.parametrize(
    ("others", "in_repository", "in_folder"),
    [
        (["mmproj-BF16", "mmproj-F16", "mmproj-F32"], "mmproj-F16", "mmproj-F16"),
        (["mmproj-model-f32", "llama-Q8_0"], "mmproj-model-f32", None),
        (["mmproj-qwen-F16"], "mmproj-qwen-F16", None),
        (["mmproj-qwen-F16", "qwen-Q8_0"], None, None),
        (["qwen", "mmproj-F16", "gemma-3.mmproj-Q8_0"], *["gemma-3.mmproj-Q8_0"] * 2),
    ],
)
def test_which_projector_goes_with_a_model(others, in_repository, in_folder):
    files = [f"{stem}.gguf" for stem in ("gemma-3-it-Q4_0", *others)]
    for own, stem in ((True, in_repository), (False, in_folder)):
        assert projector_file(files[0], files, own_repository=own) == (stem and f"{stem}.gguf")


@pytest.mark.parametrize("where", ["hub", "folder", "file"])
def test_any_member_fetches_a_projector_by_its_key(hub, members, library, folder, where):
    hub.publish("org/seeing", folder)
    name = {"hub": "org/seeing", "folder": f"{folder}:Q8_0", "file": f"{folder}/tiny-Q8_0.gguf"}
    model = library.resolve(name[where])
    pull(library, model)
    other = members.start("b")
    projector = other.manifest(model.key).projector
    assert other.manifest(projector.key) == projector
    assert pull(other, projector) == tensors_in(folder / "mmproj-F16.gguf")
    assert other.models() == []
    assert [(m.key, m.projector) for m in library.models()] == [(model.key, projector.key)]


def test_a_projector_stays_until_its_last_model_is_removed(hub, members, library, folder):
    hub.publish("org/seeing", folder)
    models = [library.resolve(f"org/seeing:{tag}") for tag in ("Q8_0", "Q4_K_M")]
    projector = models[0].projector
    for manifest in (*models, projector):
        pull(library, manifest)
    library.remove(models[0].key)
    library = members.start("a")
    assert len(library.held(projector)) == len(projector.header.tensors)
    library.remove(models[1].key)
    with pytest.raises(ModelNotFoundError):
        library.manifest(projector.key)
    assert not list((members.root / "a" / "models").iterdir())


def test_a_model_keeps_its_key_as_its_projector_is_damaged_and_replaced(library, folder):
    name, file = str(folder / "tiny-Q8_0.gguf"), folder / "mmproj-F16.gguf"
    with pytest.raises(InvalidRequestError, match="is a projector"):
        library.resolve(str(file))
    file.write_bytes(b"GGUF")
    blind = library.resolve(name)
    assert blind.projector is None
    random_projector(file)
    assert library.resolve(name).key == blind.key
    assert pull(library, library.manifest(blind.key).projector) == tensors_in(file)


def test_a_projector_is_converted_from_safetensors_on_any_member(members, library, tmp_path):
    folder = tmp_path / "smolvlm"
    save(random_model("smolvlm"), folder)
    model = library.resolve(f"{folder}:F16")
    assert library.resolve(str(folder)).projector.key == model.projector.key != model.key
    other = members.start("b")
    expected = tensors_in(convert_projector(folder, tmp_path / "expected.gguf"))
    assert pull(other, other.manifest(model.projector.key)) == expected


def test_only_a_member_without_the_folder_is_told_of_a_change(members, library, folder):
    model, other = library.resolve(f"{folder}:Q8_0"), members.start("b")
    other.manifest(model.key)
    for member in (library, other):
        member.set_projector(model.key, None)
    assert library.manifest(model.key).projector and not other.manifest(model.key).projector
    other.set_projector(model.key, model.projector.key)
    assert other.manifest(model.key).projector == model.projector
