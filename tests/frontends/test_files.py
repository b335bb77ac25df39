"""Files as users have them."""

import hashlib
import json
import os
import struct
from dataclasses import replace
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from threading import Thread

import pytest

import ggmlc
from ggmlc.frontends.gguf.hub import _matching, _models, projector
from ggmlc.support.errors import GgmlcError
from tests.helpers.cases import DENSE, LLAMA


def weights_of(path, folder):
    return ggmlc.export_ir(path, folder, force=True).manifest.files["openvino_model.bin"]


@pytest.fixture
def expected(case_file, tmp_path):
    return weights_of(case_file("llama"), tmp_path / "plain")


def split(model, folder, stem="model"):
    folder.mkdir(exist_ok=True)
    model.write(folder / f"{stem}.gguf", split_max_tensors=8)
    return sorted(folder.glob(f"{stem}-*.gguf"))


def test_a_split_file_is_given_by_any_part(tmp_path, expected):
    parts = split(LLAMA, tmp_path)
    assert [weights_of(part, tmp_path / "out") for part in parts] == [expected] * 3


def test_a_missing_renamed_or_foreign_part_is_named(tmp_path):
    first, second, third = split(LLAMA, tmp_path)
    foreign = split(DENSE["qwen3"].with_tensors({"output.weight": None}), tmp_path / "other")[1]
    third.rename(tmp_path / "renamed.gguf")
    with pytest.raises(GgmlcError, match=r"00003-of-00003\.gguf' is missing"):
        ggmlc.inspect(first)
    with pytest.raises(GgmlcError, match="one of 3 parts"):
        ggmlc.inspect(tmp_path / "renamed.gguf")
    (tmp_path / "renamed.gguf").rename(third)
    foreign.replace(second)
    with pytest.raises(GgmlcError, match="is not part 2 of this model"):
        ggmlc.inspect(first)


@pytest.mark.parametrize("name", ["sha256-0f3a", "my model 模型 é.GGUF", "a&b<c>'.gguf"])
def test_any_file_name(tmp_path, expected, name):
    folder = tmp_path / "папка 1"
    assert weights_of(LLAMA.write(tmp_path / name), folder) == expected
    assert ggmlc.verify(folder).verdict == "match"


@pytest.mark.parametrize("alignment", [8, 4096])
def test_custom_alignment(tmp_path, expected, alignment):
    path = LLAMA.with_general({"general.alignment": alignment}).write(tmp_path / "model.gguf")
    assert weights_of(path, tmp_path / "out") == expected


def test_version_two(tmp_path, case_file, expected):
    (path := tmp_path / "v2.gguf").write_bytes(b"GGUF" + struct.pack("<I", 2) + case_file("llama").read_bytes()[8:])
    assert weights_of(path, tmp_path / "out") == expected


@pytest.fixture
def hub(tmp_path):
    """A stand-in for the hub on the loopback address. Yields the environment that points to it, and its downloads."""
    root, downloads = tmp_path / "repository", []
    split(LLAMA, root, "tiny-Q8_0")
    LLAMA.write(root / "tiny-Q4_K_M.gguf")
    LLAMA.write(root / "tiny-Q4_K_S.gguf")
    files = {path.name: path.read_bytes() for path in root.iterdir()}

    class Handler(BaseHTTPRequestHandler):
        def do_HEAD(self):
            name = self.path.rpartition("/")[2]
            listing = [{"type": "file", "path": file, "size": len(data), "oid": "0"} for file, data in files.items()]
            body = json.dumps(listing).encode() if "/api/models/owner/repo/tree/" in self.path else files.get(name)
            self.send_response(200 if body else 404)
            self.send_header("X-Repo-Commit", "1" * 40)
            self.send_header("ETag", hashlib.sha256(body or b"").hexdigest())
            self.send_header("Content-Length", str(len(body or b"")))
            self.end_headers()
            return name, body or b""

        def do_GET(self):
            name, body = self.do_HEAD()
            downloads.extend([name] if name in files else [])
            self.wfile.write(body)

        def log_message(self, *arguments):
            pass

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        Thread(target=server.serve_forever, args=[0.01]).start()
        address = f"http://127.0.0.1:{server.server_port}"
        plain = os.environ | {"HF_HUB_ETAG_TIMEOUT": "2000000000"}  # more than its HTTP client can wait
        yield plain | {"HF_ENDPOINT": address, "HF_HOME": str(tmp_path / "home"), "NO_PROXY": "*"}, downloads
        server.shutdown()


def test_hub_addresses(cli, hub, tmp_path):
    environment, downloads = hub
    for address in ("hf://owner/repo/tiny-Q4_K_M.gguf", "hf://owner/repo:q4_k_m", "hf://owner/repo:Q8_0"):
        result = cli("export-ir", address, "--force", env=environment)
        assert result.returncode == 0, result.stderr
    assert downloads == ["tiny-Q4_K_M.gguf", *(f"tiny-Q8_0-0000{part}-of-00003.gguf" for part in (1, 2, 3))]
    assert ggmlc.verify(tmp_path / "tiny-Q8_0-openvino").verdict == "match"
    for address, cause in [("hf://owner/repo:Q2_K", "tiny-Q4_K_S.gguf"), ("hf://owner/repo/none.gguf", "404")]:
        result = cli("inspect", address, env=environment)
        assert (result.returncode, len(result.stderr.splitlines())) == (1, 1)
        assert cause in result.stderr


@pytest.mark.parametrize(
    ("typed", "meant"),
    [
        ("https://hub.example/owner/repo/blob/main/a/b.gguf?download=true", "hf://owner/repo/a/b.gguf"),
        ("https://hub.example/owner/repo", "hf://owner/repo"),
        ("owner/repo:Q4_K_M", "hf://owner/repo:Q4_K_M"),
        ("hf.co/owner/repo:Q8_0", "hf://owner/repo:Q8_0"),
    ],
)
def test_a_pasted_link_gets_the_address_to_write(typed, meant):
    with pytest.raises(GgmlcError, match=f"write '{meant}'"):
        ggmlc.inspect(typed)


REPOSITORY = [
    *(f"{kind}-m-Q8_0.gguf" for kind in ("mtp", "eagle3", "mmproj")),
    "m-imatrix-Q2_K.gguf",
    "m-Q8_0-tuned.gguf",
    "m-Q4_K_M.gguf",
    "m-UD-Q4_K_M.gguf",
    "m-Q4_K_M-00001-of-00002.gguf",
    "m-Q4_K_M-00002-of-00002.gguf",
    "m-BF16.gguf",
    "F16/m-00002-of-00002.gguf",
    "F16/m-00001-of-00002.gguf",
    "m.q6_k.gguf",
    "README.md",
]


@pytest.mark.parametrize(
    ("label", "chosen"),
    [
        (None, ["m-Q4_K_M.gguf"]),
        ("Q4_K_M", ["m-Q4_K_M.gguf"]),
        ("UD-Q4_K_M", ["m-UD-Q4_K_M.gguf"]),
        ("Q8_0", ["m-Q8_0-tuned.gguf"]),
        ("F16", ["F16/m-00001-of-00002.gguf"]),
        ("Q6_K", ["m.q6_k.gguf"]),
        ("Q4_K", []),
        ("Q2_K", []),
    ],
)
def test_a_label_chooses_a_model_and_never_a_drafter(label, chosen):
    assert _matching(_models(REPOSITORY), label) == chosen


@pytest.mark.parametrize(
    ("files", "chosen"),
    [
        (["mmproj-BF16.gguf", "mmproj-F32.gguf", "mmproj-F16.gguf", "m-F16.gguf"], "mmproj-F16.gguf"),
        (["mmproj-model-f16-4B.gguf", "m-Q4_0.gguf"], "mmproj-model-f16-4B.gguf"),
        (["m.mmproj.gguf"], "m.mmproj.gguf"),
        (["mmproj-7B-f16.gguf", "mmproj-13B-f16.gguf"], None),
        (["m-Q4_0.gguf"], None),
    ],
)
def test_a_repositorys_projector_is_found(files, chosen, monkeypatch):
    monkeypatch.setattr("huggingface_hub.list_repo_files", lambda repository: files)
    assert projector("hf://owner/repo:Q4_0") == (chosen and f"hf://owner/repo/{chosen}")


@pytest.mark.slow
def test_a_cached_model_works_offline(cli, hub):
    environment, downloads = hub
    assert cli("inspect", "hf://owner/repo", env=environment).returncode == 0
    for address, status in [("", 0), (":Q4_K_M", 0), ("/tiny-Q4_K_M.gguf", 0), (":Q8_0", 1)]:
        assert (
            cli("inspect", f"hf://owner/repo{address}", env=environment | {"HF_HUB_OFFLINE": "1"}).returncode == status
        )
    assert downloads == ["tiny-Q4_K_M.gguf"]


def joined(folder):
    split(LLAMA, folder / "parts", "m")
    (path := folder / "m.gguf").write_bytes(b"".join(part.read_bytes() for part in sorted(folder.glob("parts/*"))))
    return path


def piece(folder, name, start, stop):
    (folder / name).write_bytes(LLAMA.write(folder / "whole.gguf").read_bytes()[start:stop])
    return folder / name


def only_mtp(folder):
    keys = {"block_count": 2, "nextn_predict_layers": 1}
    first = dict.fromkeys(name for name in LLAMA.tensors if name.startswith("blk.0."))
    return LLAMA.with_keys(keys).with_tensors(first).write(folder / "m.gguf")


@pytest.mark.parametrize(
    ("make", "cause"),
    [
        (
            lambda folder: LLAMA.with_general({"general.type": "imatrix"}).write(folder / "m.gguf"),
            "an importance matrix",
        ),
        (lambda folder: piece(folder, "imatrix.dat", 100, 900), "an importance matrix"),
        (only_mtp, "only the MTP layers"),
        (lambda folder: replace(LLAMA, architecture="eagle3").write(folder / "m.gguf"), "is a drafter"),
        (lambda folder: piece(folder, "m.gguf.part1of2", 0, 50_000), "a raw piece.*'m.gguf'"),
        (lambda folder: piece(folder, "m.gguf.part2of2", 50_000, None), "a raw piece"),
        (joined, "joined end to end"),
        (
            lambda folder: replace(LLAMA, architecture="qwen4moe").write(folder / "m.gguf"),
            r"nearest that are: (\w+, ){2}\w+\.",
        ),
        (lambda folder: replace(LLAMA, keys={}).write(folder / "m.gguf"), "is missing"),
    ],
)
def test_a_file_that_is_no_model_is_named_for_what_it_is(tmp_path, make, cause):
    with pytest.raises(GgmlcError, match=cause) as refusal:
        ggmlc.export_ir(make(tmp_path), tmp_path / "out")
    assert "Download" not in str(refusal.value)
