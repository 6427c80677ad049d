"""Sources on the Hub: revisions, and a cache that lacks some files."""

import hashlib
import http.server
import json
import threading
import urllib.parse

import pytest

from jaxquant import _cli, checkpoint

from support.checkpoints import add_tokenizer, tiny_llama

hub = pytest.importorskip("huggingface_hub")
MODEL = "owner/model"
COMMITS = {"main": "a" * 40, "small": "b" * 40}


class Handler(http.server.BaseHTTPRequestHandler):
    """As much of the Hub as `snapshot_download` asks for. Each commit is a folder."""

    def do_GET(self):
        words = urllib.parse.unquote(self.path).partition("?")[0].split(MODEL)[1].split("/")
        _, kind, revision, *name = words
        commit = COMMITS.get(revision, revision)
        folder, headers = self.server.root / commit, {"X-Repo-Commit": commit}
        if not folder.exists():
            return self.reply(404, b"", {"X-Error-Code": "RevisionNotFound"})
        if kind == "resolve":
            body = folder.joinpath(*name).read_bytes()
            return self.reply(200, body, headers | {"ETag": hashlib.sha1(body).hexdigest()})
        files = [
            {"type": "file", "path": path.name, "size": path.stat().st_size, "oid": commit}
            for path in folder.iterdir()
        ]
        about = {"id": MODEL, "sha": commit, "siblings": [{"rfilename": f["path"]} for f in files]}
        return self.reply(200, json.dumps(files if kind == "tree" else about).encode(), {})

    def do_HEAD(self):
        self.do_GET()

    def reply(self, status, body, headers):
        self.send_response(status)
        for key, value in {**headers, "Content-Length": len(body)}.items():
            self.send_header(key, value)
        self.end_headers()
        if self.command == "GET":
            self.wfile.write(body)

    def log_message(self, *_):
        pass


@pytest.fixture
def go_offline(tmp_path, monkeypatch):
    """Serves two commits of a model from this process, until it is called."""
    for layers, commit in zip((2, 1), COMMITS.values(), strict=True):
        add_tokenizer(tiny_llama(num_hidden_layers=layers).save(tmp_path / commit, 2))
        for name in ("LICENSE", "merges.txt", "pytorch_model.bin"):
            (tmp_path / commit / name).write_text(name)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        server.root = tmp_path
        threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        download = hub.snapshot_download
        place = {"endpoint": f"http://127.0.0.1:{server.server_port}", "token": False}
        place["cache_dir"] = tmp_path / "cache"
        monkeypatch.setenv("no_proxy", "*")
        monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", False)
        monkeypatch.setattr(hub, "snapshot_download", lambda *a, **k: download(*a, **place, **k))
        yield lambda: monkeypatch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
        server.shutdown()


def test_a_revision_picks_the_config_and_the_weights(go_offline):
    for revision, layers in [(None, 2), ("small", 1), (COMMITS["small"], 1)]:
        loaded = checkpoint.load(MODEL, revision=revision)
        assert loaded.config["num_hidden_layers"] == layers
        assert len(loaded.tensors) == 2 + 9 * layers
    with pytest.raises(checkpoint.CheckpointError, match="owner/model: has no revision 'absent'"):
        checkpoint.load(MODEL, revision="absent")


def test_convert_fetches_every_file_but_other_weights(go_offline, tmp_path):
    out = tmp_path / "out"
    assert _cli.main(["convert", MODEL, str(out), "--scheme=int8", "--revision=small"]) == 0
    assert len(checkpoint.load(out).activations) == 7
    assert (out / "LICENSE").read_text() == "LICENSE"
    assert not (out / "LICENSE").is_symlink()
    assert not list(tmp_path.glob("cache/**/pytorch_model.bin"))


@pytest.mark.filterwarnings("error:owner/model")
@pytest.mark.parametrize("revision", [None, COMMITS["main"]])
def test_offline_the_weights_and_the_config_are_enough(revision, go_offline):
    hub.snapshot_download(MODEL, allow_patterns=["config.json", "*safetensors*"])
    go_offline()
    assert len(checkpoint.load(MODEL, revision=revision).tensors) == 20


def test_offline_a_command_says_what_it_lacks(go_offline, tmp_path, capsys):
    command = ["convert", MODEL, str(tmp_path / "out"), "--scheme=int8"]
    hub.snapshot_download(MODEL, allow_patterns=["config.json"])
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(hub.constants, "HF_HUB_OFFLINE", True)
        assert _cli.main(command) == 3
    hub.snapshot_download(MODEL, allow_patterns=["*safetensors*", "tokenizer.json"])
    go_offline()
    assert _cli.main(command) == 0
    assert "only those in the local cache are copied" in capsys.readouterr().err
    assert _cli.main(["generate", MODEL, "--prompt=a", "--max-tokens=1"]) == 0
    (warning,) = (line for line in capsys.readouterr().err.splitlines() if "warning" in line)
    assert "tokenizer_config.json is not in the local cache" in warning
