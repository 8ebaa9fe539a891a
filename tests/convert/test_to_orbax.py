import json
import shutil
from types import SimpleNamespace

import chex
import jax
import numpy as np
import pytest
import torch
from safetensors.numpy import load_file

import jaxloop
from convert import to_orbax as converter
from convert.to_orbax import to_orbax
from jaxloop import InputError
from jaxloop.checkpoint.orbax_store import OrbaxStore
from jaxloop.utils.files import claimed
from tests import reference
from tests.checkpoints import STOP_IDS, TEMPLATE, contents, edit_json, random_ids, save_random
from tests.processes import LIMITED, ended, python, started

IDS = random_ids(2, 24)


@pytest.fixture
def source(tmp_path):
    return save_random(tmp_path / "source", num_hidden_layers=2, dtype=torch.float16)


@pytest.fixture
def dest(tmp_path):
    return tmp_path / "converted"


def stored(folder):
    parts = json.loads((folder / "jaxloop.json").read_text())["tensors"]
    store = OrbaxStore(folder, parts)
    return {name: store.read_whole(name) for name in parts}


@pytest.mark.parametrize("tied", [False, True])
def test_a_converted_folder_works_moved_on_any_mesh_with_its_source_deleted(cli, tmp_path, tied):
    source = save_random(
        tmp_path / "source", tie_word_embeddings=tied, dtype=torch.bfloat16, max_shard_size="200KB"
    )
    expected = reference.logits(reference.load(source, reference.PATHS["block:2:5x2"]), IDS)
    assert cli("convert", source, "new/converted").code == 0
    shutil.rmtree(source)
    moved = (tmp_path / "new/converted").rename(tmp_path / "moved")
    model = jaxloop.load(moved, dtype="float32", mesh="data=1" if tied else "data=2,model=4")
    reference.assert_close(model(IDS, schedule="block:2:5x2"), expected)
    assert model.config.stop_ids == STOP_IDS
    assert jaxloop.load_tokenizer(moved).chat_template == TEMPLATE


def test_tensors_keep_their_bits_unless_a_dtype_is_given(source, dest, tmp_path):
    tensors = load_file(source / "model.safetensors")
    to_orbax(source, dest)
    chex.assert_trees_all_equal(stored(dest), tensors, strict=True)
    to_orbax(source, tmp_path / "rounded", dtype="bfloat16")
    rounded = jax.tree.map(lambda tensor: tensor.astype("bfloat16"), tensors)
    chex.assert_trees_all_equal(stored(tmp_path / "rounded"), rounded, strict=True)


def test_a_tied_config_over_two_different_tables_stays_untied(source, dest):
    edit_json(source / "config.json", tie_word_embeddings=True)
    to_orbax(source, dest)
    chex.assert_trees_all_equal(jaxloop.load(dest), jaxloop.load(source))


def test_an_interrupted_conversion_never_looks_complete_and_is_carried_on(
    source, dest, monkeypatch
):
    save_part = converter.save_part

    def interrupted(folder, part, tensors):
        save_part(folder, part, tensors)
        if part == "layer-001":  # the last
            raise KeyboardInterrupt

    with monkeypatch.context() as patch:
        patch.setattr(converter, "save_part", interrupted)
        with pytest.raises(KeyboardInterrupt):
            to_orbax(source, dest)
    for reader in (jaxloop.load, jaxloop.load_tokenizer):
        with pytest.raises(InputError, match="incomplete"):
            reader(dest)
    finished = contents(dest / "weights/layer-000")
    to_orbax(source, dest)
    assert contents(dest / "weights/layer-000") == finished
    chex.assert_trees_all_equal(jaxloop.load(dest), jaxloop.load(source))


@pytest.mark.slow
def test_a_failed_write_is_named_without_a_traceback(source, dest):
    with started("-c", LIMITED, "convert", source, dest, 30_000) as process:
        code, _, err = ended(process)
    assert (code, f"Error: Cannot write to {dest}/" in err) == (1, True), err
    to_orbax(source, dest)
    chex.assert_trees_all_equal(jaxloop.load(dest), jaxloop.load(source))


def test_a_wrong_bit_in_what_was_written_is_caught(source, dest, monkeypatch):
    save_part = converter.save_part

    def faulty(folder, part, tensors):
        tensors = {name: tensor.copy() for name, tensor in tensors.items()}
        tensors["model.norm.weight"].view(np.uint8)[-2] ^= 1
        save_part(folder, part, tensors)

    monkeypatch.setattr(converter, "save_part", faulty)
    with pytest.raises(OSError, match=r"model\.norm\.weight"):
        to_orbax(source, dest)
    with pytest.raises(InputError, match="incomplete"):
        jaxloop.load(dest)


def test_nothing_is_overwritten(cli, source, dest):
    to_orbax(source, dest)
    before = contents(source.parent)
    for target, cause in [
        (dest, "already holds"),
        (source, "not empty"),
        (source / "config.json", "Cannot write"),
        (dest.with_name("model[1]"), "pattern"),
        ("gs://bucket/model", "Mount the bucket"),
    ]:
        result = cli("convert", source, target)
        assert (result.code, cause in result.err) == (2, True)
    assert contents(source.parent) == before


def test_a_folder_that_is_being_written_is_refused(source, dest):
    with claimed(dest), pytest.raises(InputError, match="Another process"):
        to_orbax(source, dest)


@pytest.mark.parametrize(
    ("file", "named"), [("model.safetensors",) * 2, ("chat_template.jinja", "chat template")]
)
def test_a_bad_source_leaves_no_folder(cli, source, dest, file, named):
    (source / file).write_bytes((source / file).read_bytes()[:60])
    result = cli("convert", source, dest)
    assert result.code == 2
    assert named in result.err
    assert not dest.exists()


def zero(path):
    path.write_bytes(bytes(path.stat().st_size))


def empty_the_data(part):
    for path in part.glob("ocdbt.*/d/*"):
        path.write_bytes(b"")


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda dest: edit_json(dest / "jaxloop.json", format_version=2), "format version 2"),
        (lambda dest: edit_json(dest / "jaxloop.json", "tensors"), "damaged"),
        (lambda dest: (dest / "jaxloop.json").unlink(), "jaxloop.json is missing"),
        (lambda dest: (dest / "chat_template.jinja").unlink(), "chat_template.jinja is missing"),
        (lambda dest: shutil.rmtree(dest / "weights/layer-001"), "layer-001.* is missing"),
        (lambda dest: empty_the_data(dest / "weights/outer"), "outer.* is truncated"),
        (lambda dest: zero(dest / "weights/outer/_METADATA"), "outer is damaged"),
    ],
)
def test_a_damaged_or_newer_folder_is_refused(source, dest, damage, message):
    to_orbax(source, dest)
    damage(dest)
    with pytest.raises(InputError, match=message):
        jaxloop.load(dest)


def test_a_disk_without_room_is_refused_before_anything_is_written(cli, source, dest, monkeypatch):
    half = sum(tensor.nbytes for tensor in load_file(source / "model.safetensors").values())
    for free, flags in [(half - 1, []), (2 * half - 1, ["--dtype", "float32"])]:
        monkeypatch.setattr(shutil, "disk_usage", lambda _, free=free: SimpleNamespace(free=free))
        result = cli("convert", source, dest, *flags)
        assert (result.code, f"needs {(free + 1) / 1e3:.1f} kB of disk" in result.err) == (2, True)
        assert not dest.exists()
    assert f"{half / 1e3:.1f} kB of {half / 1e3:.1f} kB" in cli("convert", source, dest).err


@pytest.fixture(scope="module")
def shallow_and_deep(tmp_path_factory):
    width = {"hidden_size": 512, "intermediate_size": 2048, "dtype": torch.bfloat16}  # 8 MB a layer
    folder = tmp_path_factory.mktemp("depths")
    return [save_random(folder / str(n), num_hidden_layers=n, **width) for n in (6, 36)]


PEAK = """
import sys, jax, jaxloop
from benchmarks.work import resident_bytes
from convert.to_orbax import to_orbax
source, *dest = sys.argv[1:]
model = to_orbax(source, *dest) if dest else jaxloop.load(source, quantize="int8")
arrays = jax.block_until_ready(jax.tree.leaves(model))
print(resident_bytes() - sum(array.nbytes for array in arrays))
"""


def peak(*folders):
    """A new process's peak bytes in converting one folder to another, or beside loaded weights."""
    return int(python("-c", PEAK, *folders))


@pytest.mark.slow
def test_the_converters_memory_does_not_follow_the_depth(shallow_and_deep, tmp_path):
    shallow, deep = (peak(source, tmp_path / source.name) for source in shallow_and_deep)
    assert deep - shallow < 0.4 * 30 * 8e6


@pytest.mark.exhaustive
def test_nor_does_the_hosts_memory_in_loading(shallow_and_deep, tmp_path):
    converted = [tmp_path / source.name for source in shallow_and_deep]
    for source, dest in zip(shallow_and_deep, converted, strict=True):
        to_orbax(source, dest)
    for shallow, deep in (shallow_and_deep, converted):
        assert peak(deep) - peak(shallow) < 0.4 * 30 * 8e6
