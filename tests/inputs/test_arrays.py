"""Arrays in every format are read with their values and precision, and bad ones are refused."""

import pickle
import sys
import tracemalloc
from fractions import Fraction
from pathlib import Path

import numpy as np
import pandas as pd
import polars as pl
import pytest
from hypothesis import given
from hypothesis import strategies as st
from hypothesis.extra import numpy as arrays
from safetensors.numpy import save_file

from latentcert.errors import InputError
from latentcert.inputs import files, in_memory
from latentcert.inputs.arrays import first_non_finite, read_arrays, sibling_names, split_pick

VALUES = np.arange(6, dtype=np.float32).reshape(2, 3) / 4
SAVERS = {
    "a.npy": np.save,
    "a.npz": np.savez,
    "packed.npz": np.savez_compressed,
    "a.safetensors": lambda path, values: save_file(
        {"latent": np.ascontiguousarray(values, values.dtype.newbyteorder("="))}, path
    ),
}


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


@pytest.mark.parametrize("file", SAVERS)
@given(
    values=arrays.arrays(
        st.sampled_from(["<f2", "<f4", ">f4", "<f8", "<i4", "u1", "?"]),
        arrays.array_shapes(min_side=0, max_side=4),
    ),
    order=st.sampled_from("CF"),
)
def test_round_trip(tmp_path_factory, file, values, order):
    path = tmp_path_factory.mktemp("array") / file
    SAVERS[file](path, np.asarray(values, order=order))
    stored = read_arrays(path, file)["latent"]
    np.testing.assert_array_equal(stored.values, values)
    assert stored.values.dtype in (np.float32, np.float64)
    assert stored.precision == np.finfo(values.dtype if values.dtype.kind == "f" else float).eps


@pytest.mark.parametrize("file", ["a.npy", "a.npz", "a.safetensors"])
def test_a_transposed_array_is_mapped_and_equal(tmp_path, file):
    SAVERS[file](tmp_path / file, VALUES.T)
    values = read_arrays(tmp_path / file, file)["latent"].values
    assert isinstance(values, np.memmap)
    assert values.tolist() == VALUES.T.tolist()


@pytest.fixture
def widening_on_disk(monkeypatch):
    monkeypatch.setattr(in_memory, "IN_MEMORY_BYTES", 0)
    monkeypatch.setattr("latentcert.checks.arrays._BLOCK_VALUES", 2**12)


@pytest.mark.usefixtures("widening_on_disk")
@pytest.mark.parametrize(("narrow", "wide"), [("f2", "f4"), (">f4", "f4"), ("i1", "f8")])
def test_a_large_array_is_widened_outside_memory_and_leaves_no_file(tmp_path, home, narrow, wide):
    values = np.random.default_rng(0).integers(-99, 99, (100, 5000)).astype(narrow).T
    np.save(tmp_path / "a.npy", values)
    tracemalloc.start()
    stored = read_arrays(tmp_path / "a.npy", "a")["latent"].values
    _, peak = tracemalloc.get_traced_memory()
    tracemalloc.stop()
    assert peak < stored.nbytes / 4
    assert list((home / "cache").iterdir()) == []
    np.testing.assert_array_equal(stored, values.astype(wide), strict=True)


@pytest.mark.usefixtures("widening_on_disk")
def test_an_array_is_widened_in_memory_where_the_cache_cannot_be_written(home):
    (home / "cache").touch()
    assert read_arrays(VALUES.astype("f2"), "a")["latent"].values.tolist() == VALUES.tolist()


@pytest.mark.parametrize("in_memory_bytes", [0, 99])
@pytest.mark.parametrize("form", ["memory", "rows", "a.pt", "a.safetensors"])
def test_large_bfloat16_values_stay_finite(tmp_path, monkeypatch, torch, form, in_memory_bytes):
    monkeypatch.setattr(in_memory, "IN_MEMORY_BYTES", in_memory_bytes)
    tensor = torch.tensor([[99840.0, -100352.0], [0.5, 1.0]], dtype=torch.bfloat16, requires_grad=True)
    origin = {"memory": tensor, "rows": list(tensor)}.get(form, tmp_path / form)
    if form == "a.pt":
        torch.save(tensor, origin)
    elif form == "a.safetensors":
        pytest.importorskip("safetensors.torch").save_file({"latent": tensor.detach()}, origin)
        monkeypatch.setitem(sys.modules, "torch", None)
    stored = read_arrays(origin, "a")["latent"]
    assert stored.values.tolist() == [[99840, -100352], [0.5, 1]]
    assert (stored.values.dtype, stored.precision) == (np.float32, 2**-7)


@pytest.mark.parametrize(
    "origin", [VALUES, VALUES.tolist(), pd.DataFrame(VALUES), pl.DataFrame(VALUES), {"latent": list(VALUES)}]
)
def test_arrays_in_memory(origin):
    assert read_arrays(origin, "a")["latent"].values.tolist() == VALUES.tolist()


def test_a_masked_value_is_not_finite():
    values = read_arrays(np.ma.masked_equal(VALUES, 1), "a")["latent"].values
    assert first_non_finite(values) == (1, 1)


@pytest.mark.parametrize("names", [["7", "8"], [b"7", b"8"], [7, 8]])
def test_a_path_picks_one_array_and_still_finds_its_names(tmp_path, names):
    np.savez(tmp_path / "a.npz", h4=VALUES, h28=-VALUES, entities=names, notes=np.array([{}]))
    path = tmp_path / "a.npz:h28"
    ((key, stored),) = read_arrays(path, path.name).items()
    assert (key, stored.name, stored.values[1, 1]) == ("h28", "a.npz:h28", -1)
    assert sibling_names(path, "entities") == ["7", "8"]
    assert sibling_names(path, "queries") is None
    with pytest.raises(InputError, match='Did you mean "h28"'):
        read_arrays(tmp_path / "a.npz:h29", "a.npz")


def test_a_drive_letter_picks_nothing():
    assert split_pick(Path(r"C:\data\a.npz")) == (Path(r"C:\data\a.npz"), None)
    assert split_pick(Path(r"C:\data\a.npz:h4")) == (Path(r"C:\data\a.npz"), "h4")


def test_a_checkpoint_gives_its_tensors_and_names(tmp_path, torch):
    torch.save({"epoch": 3, "sites": {"h4": torch.ones(2, 1)}, "entities": ["a", "b"]}, tmp_path / "a.pt")
    assert list(read_arrays(tmp_path / "a.pt", "a")) == ["sites.h4", "entities"]
    assert sibling_names(tmp_path / "a.pt", "entities") == ["a", "b"]


def test_the_first_non_finite_value_is_found_in_a_later_block():
    values = np.zeros((3, 2**22), np.float16)
    assert first_non_finite(values) is None
    values[2, 1] = values[1, 7] = np.inf
    assert first_non_finite(values) == (1, 7)


@pytest.mark.parametrize("file", SAVERS)
def test_a_file_cut_anywhere_is_refused(tmp_path, file):
    SAVERS[file](tmp_path / file, VALUES)
    whole = (tmp_path / file).read_bytes()
    for length in range(0, len(whole), 7):
        (tmp_path / file).write_bytes(whole[:length])
        with pytest.raises(InputError, match="save it again"):
            read_arrays(tmp_path / file, file)


def test_a_cut_torch_file_is_refused(tmp_path, torch):
    torch.save(torch.ones(99), tmp_path / "a.pt")
    (tmp_path / "a.pt").write_bytes((tmp_path / "a.pt").read_bytes()[:-200])
    with pytest.raises(InputError, match="damaged"):
        read_arrays(tmp_path / "a.pt", "a")


@pytest.mark.parametrize("file", ["a.npy", "a.npz", "packed.npz"])
def test_object_arrays_are_refused(tmp_path, file):
    SAVERS[file](tmp_path / file, np.array([Fraction(1, 2)]))
    with pytest.raises(InputError, match="never unpickled"):
        read_arrays(tmp_path / file, file)


def test_pickles_are_refused(tmp_path, torch):
    (tmp_path / "a.npy").write_bytes(pickle.dumps(VALUES))
    torch.save({"h": Fraction(1, 2)}, tmp_path / "a.pt")
    with pytest.raises(InputError, match="is a pickle"):
        read_arrays(tmp_path / "a.npy", "a")
    with pytest.raises(InputError, match="never unpickled"):
        read_arrays(tmp_path / "a.pt", "a")


def test_a_torch_file_without_torch_names_the_extra(tmp_path, monkeypatch):
    (tmp_path / "a.pt").touch()
    monkeypatch.setitem(sys.modules, "torch", None)
    with pytest.raises(InputError, match='"torch" extra'):
        read_arrays(tmp_path / "a.pt", "a")


def test_wrong_paths(tmp_path):
    (tmp_path / "a.csv").touch()
    for file, message in (("a.npy", "no such file"), ("", "is a folder"), ("a.csv", "not an array file")):
        with pytest.raises(InputError, match=message):
            read_arrays(tmp_path / file, "a")


def test_the_limit_on_unpacking_spares_uncompressed_archives(tmp_path, monkeypatch):
    monkeypatch.setattr(files, "ARRAYS_UNPACKED_BYTES", 10)
    np.savez(tmp_path / "a.npz", VALUES)
    np.savez_compressed(tmp_path / "packed.npz", VALUES)
    assert read_arrays(tmp_path / "a.npz", "a")["latent"].values.shape == (2, 3)
    with pytest.raises(InputError, match="the limit is 10 bytes"):
        read_arrays(tmp_path / "packed.npz", "a")


@pytest.mark.parametrize(
    ("origin", "message"),
    [
        ([[1, 2], [3]], "rows differ"),
        ([1, [2]], "rows differ"),
        (np.ones(2, complex), "real numbers"),
        (pd.DataFrame({"id": ["a"], "x": [1.0]}), '"id" is not numeric'),
        (None, "holds a NoneType"),
        ({}, "holds no arrays"),
    ],
)
def test_bad_arrays_in_memory(origin, message):
    with pytest.raises(InputError, match=message):
        read_arrays(origin, "a")


@pytest.mark.parametrize(
    ("file", "limit", "message"),
    [
        ("a.npz", "ARCHIVE_MEMBERS", "has 1 members; the limit is 0"),
        ("a.safetensors", "ARRAY_HEADER_BYTES", "its header claims"),
        ("a.h5", "HDF5_LINKS", "has over 0 entries"),
        ("a.h5", "BATCH_BYTES", "has rows or chunks of 12 bytes"),
    ],
)
def test_a_file_past_a_limit_is_refused(tmp_path, monkeypatch, file, limit, message):
    if file in SAVERS:
        SAVERS[file](tmp_path / file, VALUES)
    else:
        with pytest.importorskip("h5py").File(tmp_path / file, "w") as stored:
            stored["latent"] = VALUES
    assert read_arrays(tmp_path / file, file)["latent"].values.tolist() == VALUES.tolist()
    monkeypatch.setattr(files, limit, 0)
    with pytest.raises(InputError, match=message):
        read_arrays(tmp_path / file, file)
