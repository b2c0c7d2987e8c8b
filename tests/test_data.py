"""Files to batches."""

import gzip
import hashlib
import http.server
import os
import pickle
import struct
import threading
import zipfile
import zlib
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import numpy as np
import pytest
import torch
from helpers import DIGITS, assert_same_run, call_cli, read_table, to_idx, train_tiny
from hypothesis import given, settings
from hypothesis import strategies as st
from PIL import Image
from processes import find_free_port

import iwae_dist
from iwae_dist import UserError
from iwae_dist.config import DataConfig
from iwae_dist.data.batches import BatchSampler
from iwae_dist.data.builtin import fetch_builtin_file
from iwae_dist.data.examples import read_examples, to_model_input
from iwae_dist.data.schema import Schema, infer_schema
from iwae_dist.data.source import Source
from iwae_dist.data.splits import read_given_splits

CPU = torch.device("cpu")
GREY, BITS = DIGITS[:12], DIGITS[:12] > 127
COLOUR = np.stack([DIGITS[:12], DIGITS[12:24], DIGITS[24:36]], 1)


def write_data(path, content):
    if isinstance(content, bytes):
        path.write_bytes(content)
    elif isinstance(content, list):
        for name in (".hidden", "__MACOSX"):
            (path / name).mkdir(parents=True)
        for stray in (".DS_Store", "._0.PNG", "Thumbs.db", ".hidden/1.png", "__MACOSX/2.png"):
            (path / stray).write_bytes(b"junk")
        for i, image in enumerate(content):
            image.save(path / f"{i}.PNG")
    else:
        with path.open("wb") as file:
            np.savez(file, **content) if isinstance(content, dict) else np.save(file, content)
    return path


def to_images(array, mode=None):
    return [Image.fromarray(image).convert(mode) for image in array]


def to_amat(array, newline="\n"):
    return "".join(" ".join(f"{value:.6g}" for value in row) + newline for row in array.reshape(len(array), -1))


def read_training_examples(path, likelihood="auto"):
    source = read_given_splits(DataConfig(path=str(path)))["train"]
    return read_examples(source, infer_schema(source, likelihood, "auto", None))


EQUIVALENT_FILES = {
    "bytes.npy": (GREY, GREY),
    "flat.NPY": (GREY.reshape(12, -1), GREY),
    "int64.npy": (GREY.astype(np.int64), GREY),
    "float-bytes.npy": (GREY.astype(np.float32), GREY),
    "float64.npy": (GREY / 255, GREY),
    "float16.npy": ((GREY / 255).astype(np.float16), GREY),
    "big-endian.npy": ((GREY / 255).astype(">f4"), GREY),
    "fortran.npy": (np.asfortranarray(GREY), GREY),
    "channel-last.npy": (GREY[..., None], GREY),
    "rgb.npy": (GREY[..., None].repeat(3, -1), GREY),
    "one.npz": ({"digits": GREY, "labels": np.arange(12)}, GREY),
    "keras.npz": ({"x_train": GREY, "x_test": GREY[:2], "y_train": np.eye(12)}, GREY),
    "images-idx3-ubyte": (to_idx(GREY), GREY),
    "images.GZ": (gzip.compress(to_idx(GREY)), GREY),
    "grey.amat": (to_amat(GREY / 255).encode(), GREY),
    "grey directory": (to_images(GREY), GREY),
    "rgba directory": (to_images(GREY, "RGBA"), GREY),
    "palette directory": (to_images(GREY, "P"), GREY),
    "bool.npy": (BITS, 255 * BITS),
    "ones.npy": (BITS.astype(np.int8), 255 * BITS),
    "one-bytes.npy": (BITS.astype(np.uint8), 255 * BITS),
    "windows.AMAT": (to_amat(BITS * 1, " \r\n").encode("utf-8-sig"), 255 * BITS),
    "bit directory": (to_images(BITS), 255 * BITS),
    "chw.npy": (COLOUR, COLOUR),
    "hwc.npy": (COLOUR.transpose(0, 2, 3, 1), COLOUR),
    "flat-colour.npy": (COLOUR.reshape(12, -1), COLOUR),
    "colour directory": (to_images(COLOUR.transpose(0, 2, 3, 1)), COLOUR),
}


@pytest.mark.parametrize("name", EQUIVALENT_FILES)
def test_equivalent_files_give_equal_examples(name, tmp_path):
    content, levels = EQUIVALENT_FILES[name]
    examples = read_training_examples(write_data(tmp_path / name, content))
    assert examples.schema.likelihood == ("logistic" if levels is GREY or levels is COLOUR else "bernoulli")
    assert examples.schema.shape == (3 if levels is COLOUR else 1, 28, 28)
    assert np.array_equal(examples.take(torch.arange(12)), levels.reshape(12, -1))


INVALID_FILES = {
    "nan.npy": (np.full((3, 4), np.nan), "NaN"),
    "inf.npy": (np.full((3, 4), np.inf), "infinite"),
    "range.npy": (GREY - 0.5, "from -0.5 to 254.5"),
    "levels.npy": (np.full((3, 4), 0.5), "between the 256 levels"),
    "empty.npy": (np.zeros((0, 784)), "empty"),
    "labels.npy": (np.arange(10), "labels"),
    "text.npy": (np.array([["a"]]), "not real numbers"),
    "objects.npy": (np.array([[{}]]), "pickled"),
    "objects.npz": ({"x": np.array([[{}]])}, "pickled"),
    "pickle.npy": (pickle.dumps(GREY), "pickled"),
    "two.npz": ({"a": GREY, "b": GREY}, "no obvious array"),
    "nothing.npy": (b"", "truncated"),
    "short-idx": (to_idx(GREY)[:-5], "truncated"),
    "short.gz": (gzip.compress(to_idx(GREY))[:-20], "truncated"),
    "table.xlsx": (b"1,2,3\n", "is not .npy"),
    "ragged.amat": (b"0 1\n1\n", "number of columns"),
    "empty.amat": (b"", "empty"),
    "sizes": ([*to_images(GREY), Image.new("L", (5, 6))], "28x28 and 12.PNG is 5x6"),
    "clear": ([Image.new("RGBA", (5, 5))], "transparent"),
    "deep": ([Image.new("I;16", (5, 5))], "more than 8 bits"),
    "no images": ([], "no images"),
    "photos": ([Image.new("L", (2000, 2000))], "limit"),
    "bomb.gz": (gzip.compress(struct.pack(">HBB3I", 0, 8, 3, 10**6, 28, 28) + bytes(10**5)), "expands to 0.8 GB"),
    "long.gz": (gzip.compress(to_idx(GREY) + bytes(10**6)), "damaged"),
    "wide.npy": (np.zeros((1, 2**20 + 1), bool), "limit"),
}


@pytest.mark.parametrize("name", INVALID_FILES)
def test_bad_data_names_the_file_and_the_cause(name, tmp_path):
    content, cause = INVALID_FILES[name]
    with pytest.raises(UserError) as error:
        read_training_examples(write_data(tmp_path / name, content), "logistic")
    message = str(error.value).replace(str(tmp_path), "")
    assert name in message and cause in message.replace(name, "", 1) and "\n" not in message


def test_examples_must_fit_the_model():
    grey = Source("grey.npy", GREY)
    as_colour = read_examples(grey, Schema("levels", (3, 28, 28))).take(torch.arange(12))
    assert np.array_equal(as_colour, np.tile(GREY.reshape(12, -1), 3))
    with pytest.raises(UserError, match=r"grey.npy has examples of shape \(28, 28\), but the model takes"):
        read_examples(grey, Schema("levels", (1, 14, 56)))
    with pytest.raises(UserError, match=r"row 0 of colour.npy is in colour"):
        read_examples(Source("colour.npy", COLOUR), Schema("levels", (1, 28, 28)))


def test_npz_bomb_is_refused_before_it_is_read(tmp_path):
    with (
        zipfile.ZipFile(tmp_path / "bomb.npz", "w", zipfile.ZIP_DEFLATED, compresslevel=1) as archive,
        archive.open("x.npy", "w") as file,
    ):
        np.lib.format.write_array_header_1_0(file, {"descr": "|u1", "fortran_order": False, "shape": (300, 10**6)})
        for _ in range(300):
            file.write(bytes(10**6))
    with pytest.raises(UserError, match="over 200 times its size"):
        read_training_examples(tmp_path / "bomb.npz")


def test_image_directory_loses_no_image(tmp_path):
    images, root = to_images(DIGITS[:12]), tmp_path / "data"
    for name in ("data/a", "data/runs/old", "elsewhere"):
        (tmp_path / name).mkdir(parents=True)
    for index, name in enumerate(["a/0.jpg", "a/1.jfif", "a/2.avif", "../elsewhere/3.png", "runs/old/samples.png"]):
        images[index].save(root / name)
    images[5].save(root / "pages.tif", save_all=True, append_images=images[6:8])
    for name in ("runs/old/run.json", "runs/old/config.yaml", "labels.txt"):
        (root / name).touch()
    (root / "b").symlink_to(tmp_path / "elsewhere")
    (root / "a/cycle").symlink_to(root)
    source = read_training_examples(root).source
    assert source.file_names == ["a/0.jpg", "a/1.jfif", "a/2.avif", "b/3.png", *(f"pages.tif#{i}" for i in range(3))]
    assert np.array_equal(source.array[4:, 0], DIGITS[5:8]) and "labels.txt" in source.notes[0]
    Image.new("L", (5, 5)).save(root / "a/50.png")
    with pytest.raises(UserError, match=r"a/0.jpg is 28x28 and a/50.png is 5x5"):
        read_training_examples(root)


def test_16_bit_colour_png_is_refused(tmp_path):
    def to_chunk(name, body):
        return struct.pack(">I", len(body)) + name + body + struct.pack(">I", zlib.crc32(name + body))

    header, pixels = struct.pack(">IIBBBBB", 1, 1, 16, 2, 0, 0, 0), zlib.compress(b"\0" + b"\3\xff" * 3)
    chunks = to_chunk(b"IHDR", header) + to_chunk(b"IDAT", pixels) + to_chunk(b"IEND", b"")
    (tmp_path / "a.png").write_bytes(b"\x89PNG\r\n\x1a\n" + chunks)
    with pytest.raises(UserError, match="more than 8 bits"):
        read_training_examples(tmp_path)


def test_one_colour_image_among_grey_ones_is_named(tmp_path, capsys):
    images = DIGITS[:30, ..., None].repeat(3, -1)
    images[7, 0, 0, 2] = 1
    train_tiny(tmp_path / "run", write_data(tmp_path / "data", to_images(images)))
    output = capsys.readouterr().out
    assert "shape (3, 28, 28), logistic" in output.splitlines()[0] and "such as 7.PNG" in output


def test_output_rows_name_their_files_and_never_as_a_formula(tmp_path):
    directory = write_data(tmp_path / "data", to_images(DIGITS[:30]))
    (directory / "0.PNG").rename(directory / "=1+1,a.png")
    train_tiny(tmp_path / "run", directory)
    call_cli("encode", tmp_path / "run", "--split=all", "--out", tmp_path / "z.npy", "--index_out", tmp_path / "z.csv")
    assert [row["source"] for row in read_table(tmp_path / "z.csv")] == [
        *(f"{i}.PNG" for i in range(1, 30)),
        "./=1+1,a.png",
    ]
    with pytest.raises(UserError, match="would overwrite an input"):
        call_cli("sample", tmp_path / "run", "--out", directory / "1.PNG")


def test_change_to_a_mapped_file_is_detected(tmp_path):
    examples = read_training_examples(path := write_data(tmp_path / "x.npy", GREY))
    os.truncate(path, 200)
    with pytest.raises(UserError, match="has changed while it was in use"):
        examples.take(torch.arange(12))


@settings(derandomize=True, deadline=None, max_examples=60, database=None)
@given(n=st.integers(1, 60), size=st.integers(1, 70), ranks=st.integers(1, 5), epoch=st.integers(0, 3))
def test_ranks_partition_each_global_batch_exactly(n, size, ranks, epoch):
    examples = read_examples(Source("x", np.arange(n)[:, None]), Schema("reals", (1,)))

    def list_batches(ranks):
        sources = [BatchSampler(examples, size, 7, rank, ranks, CPU) for rank in range(ranks)]
        steps = zip(*(source.iterate_batches(epoch * source.steps_per_epoch) for source in sources), strict=True)
        return [
            sorted(
                row
                for b in shards
                for row in zip(*(t.flatten().tolist() for t in (b.values, *b.keys, b.weight)), strict=True)
                if row[-1]
            )
            for shards in steps
        ]

    batches = list_batches(ranks)
    assert batches == list_batches(1)
    assert sorted(row[0] for batch in batches for row in batch) == list(range(n))
    assert all(sum(row[-1] for row in batch) == pytest.approx(1) for batch in batches)


def test_binarization():
    grey = np.tile(np.array([0, 51, 128, 255], np.uint8), (1, 5000))

    def read(binarize):
        return read_examples(Source("x", grey), Schema("grey", grey.shape[1:], binarize))

    def read_pixels(binarize, epoch, seed=0):
        batch = next(BatchSampler(read(binarize), 1, seed, 0, 1, CPU).iterate_batches(epoch))
        return to_model_input(batch.values, batch.keys[0], binarize).view(-1, 4)

    for x in (read_pixels("dynamic", 0), read("dynamic").get_inputs(torch.arange(1))[0].view(-1, 4)):
        assert x.unique().tolist() == [0, 1] and x[:, 0].max() == 0 and x[:, 3].min() == 1
        assert x.mean(0).tolist() == pytest.approx([0, 0.2, 0.5, 1], abs=0.02)
    assert not read_pixels("dynamic", 0).equal(read_pixels("dynamic", 1))
    assert read_pixels("static", 0).equal(read_pixels("static", 1, seed=3))
    assert read_pixels("threshold", 0).mean(0).tolist() == [0, 0, 1, 1]
    assert read_pixels("none", 0)[0].tolist() == pytest.approx([0, 0.2, 128 / 255, 1])


def test_data_fed_from_a_mapped_file_gives_the_same_run(tiny, tiny_run, tmp_path):
    options = tiny | {"data.device_gb": 0, "out": tmp_path}
    train = read_training_examples(tiny["data.path"]).to(CPU, 0)
    assert train.resident is None and isinstance(train.source.array, np.memmap)
    iwae_dist.train("reference", options)
    assert_same_run(tmp_path, tiny_run)


def test_a_download_happens_once_and_is_checked(tmp_path, monkeypatch):
    from torchvision.datasets import KMNIST

    name, content, requests = "train-images-idx3-ubyte.gz", gzip.compress(to_idx(GREY)), []

    class Mirror(http.server.SimpleHTTPRequestHandler):
        def log_request(self, *_):
            requests.append(self.command)

    write_data(tmp_path / name, content)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), partial(Mirror, directory=tmp_path)) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        monkeypatch.setattr(
            KMNIST, "mirrors", [f"http://127.0.0.1:{p}/" for p in (find_free_port(), server.server_port)]
        )
        data = DataConfig("kmnist", str(tmp_path / "root"))
        with pytest.raises(UserError, match=r"corrupted.*--data\.root.*quickstart"):
            fetch_builtin_file(data, "train")
        assert not list(tmp_path.glob("root/KMNIST/raw/train*"))
        monkeypatch.setattr(KMNIST, "resources", [(name, hashlib.md5(content).hexdigest())])
        one_download = requests.copy()
        requests.clear()
        with ThreadPoolExecutor(4) as pool:
            files = list(pool.map(lambda _: fetch_builtin_file(data, "train").read_bytes(), range(4)))
        server.shutdown()
    assert files == [content] * 4 and requests == one_download
