"""A run knows every byte of its model that matters, and reads a large file only once."""

import hashlib
import json
import os
import time

import pytest
from tokenizers import Tokenizer, normalizers

from convert.to_orbax import to_orbax
from jaxloop.checkpoint import file_hashes
from jaxloop.checkpoint.identity import weight_digests
from jaxloop.checkpoint.source import Source
from tests.checkpoints import TEMPLATE, contents, edit_json, edit_tensors
from tests.eval.folders import write_rows

FLAGS = "--data rows.jsonl --methods baseline --max-new-tokens 2 --mesh data=1".split()


def lowercase(folder):
    tokenizer = Tokenizer.from_file(str(folder / "tokenizer.json"))
    tokenizer.normalizer = normalizers.Lowercase()
    tokenizer.save(str(folder / "tokenizer.json"))


def thinking_branch(folder):
    (folder / "chat_template.jinja").write_text(TEMPLATE + "{% if enable_thinking %}Hm{% endif %}")


def retrain(folder):
    edit_tensors(folder, lambda tensors: tensors["model.embed_tokens.weight"][1:130].mul_(1.01))


@pytest.mark.parametrize(
    ("change", "named"),
    [(lowercase, "tokenizer"), (thinking_branch, "chat template"), (retrain, "weights")],
)
def test_a_small_change_to_the_model_is_refused_on_resuming(cli, folder, tmp_path, change, named):
    write_rows(tmp_path / "rows.jsonl", [("Q", "A")])
    assert cli("eval", "--model", folder, *FLAGS).code == 0
    before = contents(tmp_path / "runs")
    change(folder)
    result = cli("eval", "--model", folder, *FLAGS)
    assert (result.code, f"whose {named} had other contents" in result.err) == (2, True)
    assert contents(tmp_path / "runs") == before


def test_a_converted_folder_has_its_sources_digest_or_else_its_own(folder, tmp_path):
    to_orbax(folder, dest := tmp_path / "converted")
    assert weight_digests(Source.find(dest)) == weight_digests(Source.find(folder))
    edit_json(dest / "jaxloop.json", "digest", "adapter")  # as the first release wrote it
    assert list(weight_digests(Source.find(dest))) == ["converted weights"]


@pytest.fixture
def reads(monkeypatch, tmp_path):
    """The files that are hashed."""
    read, file_digest = [], hashlib.file_digest
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setattr(hashlib, "file_digest", lambda f, n: read.append(f) or file_digest(f, n))
    monkeypatch.setattr(file_hashes, "_WORTH_KEEPING", 0)
    monkeypatch.setattr(file_hashes, "_SECONDS_OF_SLACK", 0)
    return read


def test_a_file_is_read_again_only_after_a_write_even_if_that_keeps_its_time(reads, tmp_path):
    (path := tmp_path / "weights").write_bytes(b"old")
    first, stat = file_hashes.digest_of([path]), path.stat()
    assert (file_hashes.digest_of([path]), len(reads)) == (first, 1)
    time.sleep(0.05)
    path.write_bytes(b"new")
    os.utime(path, ns=(stat.st_atime_ns, stat.st_mtime_ns))
    assert file_hashes.digest_of([path]) != first


@pytest.mark.parametrize("in_cache", [True, False])
def test_the_hubs_hash_serves_until_the_file_is_written_to(reads, tmp_path, in_cache):
    name, path = hashlib.sha256(b"old").hexdigest(), tmp_path / "model.safetensors"
    (copy := tmp_path / "copy").write_bytes(b"old")
    if in_cache:
        (tmp_path / "blobs").mkdir()
        (tmp_path / "blobs" / name).write_bytes(b"old")
        time.sleep(0.05)
        path.symlink_to(f"blobs/{name}")
    else:
        path.write_bytes(b"old")
        (notes := tmp_path / ".cache/huggingface/download").mkdir(parents=True)
        (notes / f"{path.name}.metadata").write_text(f"commit\n{name}\n{time.time() + 0.01}\n")
    first = file_hashes.digest_of([path])
    assert not reads
    assert file_hashes.digest_of([copy]) == first
    time.sleep(0.05)
    path.write_bytes(b"new")
    assert file_hashes.digest_of([path]) != first


def test_a_config_key_that_leaves_its_default_is_refused(cli, saved, tmp_path):
    write_rows(tmp_path / "rows.jsonl", [("Q", "A")])
    assert cli("eval", "--model", saved(), *FLAGS, "--out=run").code == 0
    run = json.loads((tmp_path / "run/run.json").read_text())
    run["settings"]["config"]["logit_softcap"] = 30
    (tmp_path / "run/run.json").write_text(json.dumps(run))
    assert "config[logit_softcap] 30" in cli("eval", "--model", saved(), *FLAGS, "--out=run").err
