import os

import pytest

from potluck.core.errors import InvalidRequestError
from potluck.core.plan import Constraints, LoadOptions
from potluck.disk import Record
from potluck.mesh.identity import Invitation
from potluck.node.home import Home
from potluck.node.settings import parse_entry, with_secret
from tests.support.settings import load_settings

CONFIG = 'name = "attic"\nmesh-port = 9000\npeer = "10.0.0.2:8374"\nmemory = "1.5G"\n'


@pytest.fixture(autouse=True)
def no_variables(monkeypatch):
    for name in [name for name in os.environ if name.startswith("POTLUCK_")]:
        monkeypatch.delenv(name)


@pytest.fixture
def config(tmp_path):
    return tmp_path / "config.toml"


def test_flags_beat_variables_which_beat_the_file(config, monkeypatch):
    config.write_text(CONFIG + "port = 1\nthreads = 1\n")
    for name, value in {"PORT": "2", "THREADS": "2", "NO_DISCOVERY": "1", "DEVICE": "a, b"}.items():
        monkeypatch.setenv(f"POTLUCK_{name}", value)
    settings = load_settings(config, {"threads": 3, "name": None})
    assert (settings.name, settings.port, settings.threads) == ("attic", 2, 3)
    assert (settings.no_discovery, settings.device) == (True, ("a", "b"))
    assert (settings.peer, settings.memory_bytes) == (("10.0.0.2:8374",), 3 << 29)


@pytest.mark.parametrize(
    "data",
    [
        CONFIG.encode("utf-8-sig"),
        CONFIG.encode("utf-16"),
        CONFIG.replace("\n", "\r\n").encode(),
        CONFIG.replace("mesh-port", "Mesh_Port").encode(),
    ],
)
def test_a_file_as_people_save_it_reads_the_same(config, data):
    config.write_text(CONFIG)
    clean = load_settings(config, {})
    config.write_bytes(data)
    assert load_settings(config, {}) == clean


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ('memmory = "1G"', "Did you mean memory"),
        ("port = 70000", "wrong value for port"),
        ('memory = "lots"', "--memory 'lots' is not a size"),
        ('disk = "lots"', "--disk 'lots' is not a size"),
        ('memory = "6"', "needs a unit"),
        ('name = "a,b"', "can't name a node"),
        ('host = "0.0.0.0"', "needs a key"),
        ('disk = "200"', "needs a unit"),
        ('allow-origin = "localhost:3000"', "isn't an origin"),
        ('allow-origin = "*"', "every web page"),
        ('allow-host = "den:80"', "without a port"),
        ('api-key = "key "', "No client could send"),
        ('load = "./llama3"', "not a model name"),
        ('load = "a/b copies=2"', "unknown field `copies`"),
        ('load = "a/b replicas=0"', ">= 1 for `replicas`"),
        ('load = "a/b replicas=2 split=a+b"', "places one copy"),
        ('load = "a/b draft=./small"', "not a model name"),
        ("version = 2", "newer Potluck"),
        ("name = attic", "line 1"),
    ],
)
def test_a_wrong_setting_is_named(config, text, message):
    config.write_text(text)
    with pytest.raises(InvalidRequestError, match=message):
        load_settings(config, {})


def test_models_to_load_carry_their_options(config, monkeypatch):
    options = "Split=a+b:CUDA0=8  kv_cache=q8_0 context=4096 speculation=false draft=none"
    monkeypatch.setenv(
        "POTLUCK_LOAD", f"a/b:q8_0 replicas=2, /my models/x=1.gguf {options}\r\nc/d,"
    )
    constraints = Constraints(4096, "q8_0", ("a", "b:CUDA0=8"))
    assert list(map(parse_entry, load_settings(config, {}).load)) == [
        ("a/b:Q8_0", LoadOptions(Constraints(replicas=2))),
        ("/my models/x=1.gguf", LoadOptions(constraints, "none", speculate=False)),
        ("c/d", LoadOptions()),
    ]


def test_a_record_is_versioned_and_survives_damage(tmp_path):
    record = Record(tmp_path / "contexts.json", dict[str, int], 1)
    record.path.write_text('{"version": 1, "data": {"key": 2048}}')
    assert record.read() == {"key": 2048}
    record.path.write_text('{"version": 1, "da')
    assert record.read() is None
    record.path.write_text('{"version": 2, "data": []}')
    with pytest.raises(InvalidRequestError, match="newer Potluck"):
        record.read()
    raised = Record(record.path, list[int], 2)
    assert raised.read() == []
    raised.write([1])
    with pytest.raises(InvalidRequestError, match="newer Potluck"):
        record.read()


def test_the_owners_proof_goes_to_its_own_node_alone(tmp_path):
    home = Home.at(tmp_path)
    assert home.owner_headers("http://127.0.0.1:8373") == {}
    home.url.write("http://127.0.0.1:8373")
    home.owner_token.write("token")
    assert home.owner_headers("http://127.0.0.1:8373/") == {"Potluck-Owner": "token"}
    for other in (
        "127.0.0.1:8375",
        "127.0.0.2:8373",
        "[::1]:8373",
        "localhost:8373",
        "den:8373",
        "[",
    ):
        assert home.owner_headers(f"http://{other}") == {}
    with home.claim():  # The next node's token must not go to the port of one that was killed.
        home.owner_token.write("next")
        assert home.owner_headers("http://127.0.0.1:8373") == {}


def test_one_node_at_a_time_uses_a_home(tmp_path):
    with Home.at(tmp_path).claim(), pytest.raises(InvalidRequestError, match="Another node"):
        Home.at(tmp_path).claim().__enter__()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_key_and_a_secret_come_from_files(config, tmp_path, monkeypatch, encoding):
    file = tmp_path / "value"
    file.write_bytes("\r\nsésame ouvre\r\n".encode(encoding))
    config.write_text('api-key = "older"\nhost = "0.0.0.0"')
    monkeypatch.setenv("POTLUCK_API_KEY_FILE", str(file))
    monkeypatch.setenv("POTLUCK_SECRET", "another secret")
    settings, secret = with_secret(load_settings(config, {"secret_file": str(file)}))
    assert settings.api_key == secret == "sésame ouvre"
    assert load_settings(config, {"api_key": "newer"}).api_key == "newer"
    with pytest.raises(InvalidRequestError, match="both"):
        load_settings(config, {"api_key": "newer", "api_key_file": str(file)})


@pytest.mark.parametrize("lead", ["", "potluck up --join "])
def test_an_invitation_may_take_the_secrets_place(config, tmp_path, monkeypatch, lead):
    invitation = Invitation("a shared secret", ("127.0.0.1:8374",))
    (tmp_path / "line").write_text(f"{lead}{invitation.code()}\n")
    settings, _ = with_secret(load_settings(config, {"secret_file": str(tmp_path / "line")}))
    assert Invitation.parse(settings.join) == invitation
    monkeypatch.setenv("POTLUCK_SECRET", (tmp_path / "line").read_text())
    settings, secret = with_secret(load_settings(config, {}))
    assert (Invitation.parse(settings.join), secret) == (invitation, None)


@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (None, "No such file"),
        (b" \n", "is empty"),
        (b"hunter2\nhunter3", "one line"),
        (b"hunter2\xff", "UTF-8"),
        (b"hunter2" * 10_000, "one line"),
    ],
    ids=["missing", "empty", "two lines", "binary", "long"],
)
def test_a_bad_key_file_is_named_but_never_shown(config, tmp_path, data, cause):
    file = tmp_path / "key"
    if data:
        file.write_bytes(data)
    with pytest.raises(InvalidRequestError, match=cause) as raised:
        load_settings(config, {"api_key_file": str(file)})
    assert str(file) in str(raised.value) and "hunter" not in str(raised.value)


def test_yield_is_a_key_and_a_variable_though_it_is_a_keyword_in_python(config, monkeypatch):
    config.write_text("yield = true\n")
    assert load_settings(config, {}).yield_
    monkeypatch.setenv("POTLUCK_YIELD", "off")
    assert not load_settings(config, {}).yield_
