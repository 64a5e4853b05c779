"""From folders and archives to stores."""

import io
import os
import pickle
import shutil
import tarfile
import time
import zipfile
from pathlib import Path

import h5py
import lookalikes
import numpy as np
import pytest
from helpers import TEACHER, TOY, cloud, p2v, p2v_json, refusal, save, start

from p2v import P2VError
from p2v.data import keeping, shelf
from p2v.data.benchmarks import catalog
from p2v.data.files import archives, reading
from p2v.data.files.options import FileOptions
from p2v.data.naming import declare, open_data
from p2v.data.store import Store


def fill(patterns, count=5):
    for offset, pattern in enumerate(patterns):
        for number in range(count):
            save(Path("mine", pattern, f"{number}.npy"), cloud(number=100 * offset + number))


def stores():
    return [Store(path) for path in shelf.declared()]


def sizes(store):
    return {name: len(rows) for name, rows in store.splits.items()}


@pytest.mark.parametrize(
    ("folders", "classes", "splits"),
    [
        (["."], [], {"train": 5}),
        (["b", "a"], ["a", "b"], {"train": 8, "test": 2}),
        (["wrapper/b", "wrapper/a"], ["a", "b"], {"train": 8, "test": 2}),
        (["a/train", "a/test", "b/Train"], ["a", "b"], {"train": 10, "test": 5}),
        (["Train/a", "train/b", "val/a", "TEST/b"], ["a", "b"], {"train": 10, "val": 5, "test": 5}),
        (["train/a", "train/b", "val/a"], ["a", "b"], {"train": 10, "test": 5}),
        (["train/Night stand", "train/b", "test/night_stand"], ["b", "night_stand"], {"train": 10, "test": 5}),
        (["bus", "car", "train"], ["bus", "car", "train"], {"train": 12, "test": 3}),
        (["train/bus", "train/train", "test/bus", "test/train"], ["bus", "train"], {"train": 10, "test": 10}),
        (["bus/train", "bus/test", "train/train", "train/test"], ["bus", "train"], {"train": 10, "test": 10}),
        (["train/a", "train/b", "test"], ["a", "b"], {"train": 13, "test": 2}),
        (["a", "b", "."], ["a", "b"], {"train": 13, "test": 2}),
        (["pièce [red]/deep", "=1+1"], ["=1+1", "pièce [red]"], {"train": 8, "test": 2}),
        (["a/train", "a/eval", "b/train", "b/eval"], ["a", "b"], {"train": 10, "test": 10}),
        (["train/a", "train/b", "test_set/a"], ["a", "b"], {"train": 10, "test": 5}),
        (["TrainingData/a", "TrainingData/b", "dev/a", "hold-out/b"], ["a", "b"], {"train": 10, "val": 5, "test": 5}),
        (["parts_train/a", "parts_train/b", "parts_test/a"], ["a", "b"], {"train": 10, "test": 5}),
        (["a_train", "a_test", "b_train", "b_test"], ["a", "b"], {"train": 10, "test": 10}),
        (["valid", "invalid"], ["invalid", "valid"], {"train": 8, "test": 2}),
        (["train/valid", "train/broken", "valid/valid"], ["broken", "valid"], {"train": 10, "test": 5}),
        (["valid/train", "valid/test", "broken/train"], ["broken", "valid"], {"train": 10, "test": 5}),
        (["test_tube", "train_car", "bolt"], ["bolt", "test_tube", "train_car"], {"train": 12, "test": 3}),
        (["a/train_clean", "a/test_noisy", "b/train_clean", "b/test_noisy"], ["a", "b"], {"train": 10, "test": 10}),
        (["train_synthetic/a", "train_synthetic/b", "test_real/a"], ["a", "b"], {"train": 10, "test": 5}),
        (["tr/a", "tr/b", "te/a"], ["a", "b"], {"train": 10, "test": 5}),
        (["train/a", "train/b", "test/a", "unlabelled"], ["a", "b"], {"train": 15, "test": 5}),
    ],
)
def test_own_layouts(folders, classes, splits):
    fill(folders)
    for clutter in (
        "__MACOSX/a/._0.npy",
        ".DS_Store",
        "README.txt",
        f"{folders[0]}/._1.npy",
        "classes.txt",
        "photo.jpg",
        "docs/about.txt",
    ):
        lookalikes.write(Path("mine", clutter), "some words\n")
    store = open_data("mine")
    assert (store.schema.classes, sizes(store), store.provenance.skipped) == (classes, splits, [])


def test_identical_shapes_never_end_up_on_both_sides_of_a_split():
    fill(["a", "b"], 10)
    for number in range(10):
        save(f"mine/a/copy{number}.npy", cloud(number=number)[::-1] * 25.4 + 7)
    store = open_data("mine")
    assert sizes(store) == {"train": 24, "test": 6}
    assert not set(store.keys[store.splits["train"]]) & set(store.keys[store.splits["test"]])
    save("mine/a/test/again.npy", cloud(number=3))
    assert "a/test/again.npy is a copy of a/3.npy" in p2v("data", "preprocess", "mine").stderr
    store = open_data("mine")
    assert sizes(store) == {"train": 28, "test": 1}
    assert not set(store.keys[store.splits["train"]]) & set(store.keys[store.splits["test"]])


def test_the_drawn_split_does_not_depend_on_how_the_data_is_prepared():
    fill(["a", "b"], 10)
    corners = np.array([[0, 0, 0], [1, 0, 0], [0, 2, 0], [0, 0, 3.0]])
    np.savez("mine/a/mesh.npz", points=corners, faces=[[0, 1, 2], [0, 1, 3], [0, 2, 3], [1, 2, 3]])
    keys = [
        declare(Path("mine"), FileOptions(**given))[0].keys.tolist()
        for given in ({}, {"up": "z"}, {"up": "x", "points": 64})
    ]
    assert keys[0] == keys[1] == keys[2] and len(set(keys[0])) == 21


def test_shapes_are_found_whatever_they_are_called_and_stacks_keep_their_labels():
    for name in ("license_plate_1", "notes_holder", "LICENSE"):
        save(f"named/{name}.txt", cloud())
    assert len(open_data("named").sizes) == 2
    for batch in ("monday", "tuesday"):
        lookalikes.hdf5(Path("stacks", batch, "scans.h5"), np.arange(6) % 3)
    assert open_data("stacks").schema.classes == ["0", "1", "2"]


def test_archives_of_one_name_do_not_overwrite_each_other():
    fill(["a", "b"])
    for name in "ab":
        shutil.make_archive(f"packed/{name}/scans.v1", "gztar", f"mine/{name}")
    store = open_data("packed")
    assert (store.schema.classes, len(store.sizes)) == (["a", "b"], 10)


@pytest.mark.parametrize("kind", ["zip", "gztar", "xztar"])
def test_mangled_archives_unpack_or_are_refused(kind):
    fill(["é"], 2)
    whole, random = Path(shutil.make_archive("packed", kind, "mine")).read_bytes(), np.random.default_rng(0)
    refused = 0
    for number in range(150):
        mangled = np.frombuffer(whole, np.uint8).copy()
        mangled[random.integers(-200, 100, 3)] = random.integers(256, size=3)
        Path("mangled").write_bytes(mangled.tobytes())
        try:
            archives.unpack(Path("mangled"), Path("unpacked", str(number)))
        except P2VError:
            refused += 1
    assert refused > 20


def test_one_broken_file_is_named_and_the_result_says_incomplete():
    fill(["a", "b"])
    lookalikes.write("mine/a/[bad].xyz", "")
    result = p2v("data", "preprocess", "mine", status=3)
    assert "a/[bad].xyz is empty" in result.stderr and "Incomplete: 1" in result.stdout
    assert p2v_json("pretrain", "small", "--data", "mine", *TOY, "--epochs", 1)["skipped_files"] == 1


def test_a_source_is_prepared_once_and_again_when_it_changes_with_its_options_kept():
    fill(["."])
    before = {path: path.read_bytes() for path in Path("mine").iterdir()}
    p2v("data", "preprocess", "mine", "--name", "scans", "--up", "z", "--points", 64)
    written = open_data("scans").path.stat().st_mtime_ns
    assert open_data("mine").path.stat().st_mtime_ns == written
    assert {path: path.read_bytes() for path in Path("mine").iterdir()} == before
    save("mine/new.npy", cloud("lamp"))
    store = open_data("mine")
    assert (store.name, store.schema.up, store.sizes.tolist()) == ("scans", "z", [64] * 6)
    assert "scans" in p2v("data", "list").stdout
    save("other/0.npy", cloud())
    assert "belongs to" in refusal("data", "preprocess", "other", "--name", "scans")


def test_nothing_rotates_about_a_guessed_axis(shapes):
    command = ["pretrain", "point2vec", "--data", shapes, *TOY, *TEACHER, "--epochs", 1, "--aligned"]
    assert "not rotated" in p2v(*command).stderr
    assert "not rotated" not in p2v(*command, "--up", "z").stderr


def test_stacks_are_read_in_ranges(monkeypatch):
    lookalikes.hdf5(Path("stack.h5"), np.arange(30) % 3 + 9)
    whole = open_data("stack.h5")
    shutil.copy("stack.h5", "copy.h5")
    monkeypatch.setattr(reading, "STACK_BYTES", 4000)
    assert open_data("copy.h5").provenance.fingerprint == whole.provenance.fingerprint
    assert whole.schema.classes == ["9", "10", "11"]


def test_a_data_folder_of_the_authors_is_ready_in_one_command():
    assert "Not the published" in p2v("data", "preprocess", lookalikes.everything(Path("data"))).stderr
    found = {store.name: store for store in stores()}
    assert {name: sizes(store) for name, store in found.items() if "fewshot" not in name} == {
        "modelnet40": {"train": 12, "test": 6},
        "modelnet40-resampled": {"train": 2, "test": 1},
        "scanobjectnn-obj_bg": {"train": 8, "test": 4},
        "scanobjectnn-obj_only": {"train": 9, "test": 4},
        "scanobjectnn-pb_t50_rs": {"train": 10, "test": 4},
        "shapenet55": {"train": 8, "test": 2},
        "shapenetpart": {"train": 8, "test": 4},
    }
    names = {name: {store.schema.classes[label] for label in store.labels} for name, store in found.items()}
    assert names["scanobjectnn-obj_bg"] == {"bag", "bed"} and names["shapenet55"] == {
        "table",
        "chair",
        "airplane",
    }
    assert names["modelnet40-fewshot"] == {"car", "chair", "cone"}
    assert all(store.schema.up == "y" and not store.schema.benchmark for store in found.values())


def test_own_classes_in_modelnets_layout_are_own_data():
    lookalikes.modelnet40(Path("mine"))
    lookalikes.write("mine/modelnet40_ply_hdf5_2048/shape_names.txt", "nut\nbolt\nwasher\n")
    (store,) = declare(Path("mine"))
    assert (store.name, store.schema.classes, store.schema.up) == ("mine", ["nut", "bolt", "washer"], None)


def test_only_the_published_sizes_count_as_the_benchmark(monkeypatch):
    lookalikes.modelnet40(Path("first"))
    assert open_data("first").name == "first" and not stores()  # passing it to --data claims no name
    for key, value in (("sizes", [12, 6]), ("points", 80)):
        monkeypatch.setitem(catalog.entries()["modelnet40"], key, value)
    lookalikes.modelnet40(Path("second"))
    lookalikes.modelnet40(Path("third"), train=11)
    assert [(s.name, s.schema.benchmark) for f in ("second", "third") for s in declare(Path(f))] == [
        ("modelnet40", "modelnet40"),
        ("third", None),
    ]


@pytest.mark.parametrize("kind", ["zip", "gztar"])
def test_archives_are_recognised_by_content(kind):
    lookalikes.shapenet55(Path("source"))
    Path(shutil.make_archive("packed", kind, "source", "ShapeNet55")).rename("download.bin")
    assert "split lists" in refusal("data", "preprocess", "download.bin")
    for name in ("train.txt", "test.txt"):
        shutil.copy(Path("source", name), name)
    assert sizes(declare(Path("download.bin"))[0]) == {"train": 8, "test": 2}
    assert not any(Path("prepared/partial").iterdir())


def test_hostile_and_damaged_archives_are_refused(monkeypatch):
    with zipfile.ZipFile("escape.zip", "w") as archive:
        archive.writestr("a/../../../../outside.xyz", "1 2 3")
    with tarfile.open("escape.tar", "w") as archive:
        archive.addfile(tarfile.TarInfo(str(Path("outside.xyz").resolve())), io.BytesIO())
    with zipfile.ZipFile("bomb.zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("a.xyz", b"0" * 10**7)
    Path("short.zip").write_bytes(Path("bomb.zip").read_bytes()[:5000])
    monkeypatch.setattr(archives, "FREE_EXPANSION_BYTES", 10**6)
    for name, reason in (
        ("escape.zip", "escapes"),
        ("escape.tar", "escapes"),
        ("bomb.zip", "times its size"),
        ("short.zip", "cut short"),
    ):
        assert reason in refusal("data", "preprocess", name)
    assert not list(Path().rglob("outside.xyz"))


def test_a_pickle_that_names_code_is_refused():
    class Code:
        def __reduce__(self):
            return os.mkdir, ("ran",)

    lookalikes.write("folds/5way_10shot/0.pkl", pickle.dumps(Code()))
    assert "names code" in refusal("data", "preprocess", "folds")
    assert not Path("ran").exists()


def test_missing_data_prints_the_command_that_gets_it():
    assert "p2v data download shapenet55" in refusal("pretrain", "recipes/point2vec.toml")
    message = refusal("finetune", "--task", "scanobjectnn", "--variant", "obj_bg")
    assert "p2v data download scanobjectnn-obj_bg" in message


@pytest.fixture(scope="module")
def many(tmp_path_factory):
    folder, random = tmp_path_factory.mktemp("many"), np.random.default_rng(0)
    for number in range(1500):
        save(folder / "ab"[number % 2] / f"{number}.xyz", random.normal(size=(40, 3)))
    return folder


def test_killed_preprocessing_goes_on_to_the_same_store(many, monkeypatch):
    process = start("data", "preprocess", many)
    while not (shards := list(Path("prepared").glob("partial/*/shards/*.json"))) and process.poll() is None:
        time.sleep(0.002)
    process.kill()
    process.communicate()  # returns only once the workers are gone too
    assert not stores()
    reads = []
    monkeypatch.setattr(keeping, "in_parallel", map)
    monkeypatch.setattr(keeping, "read", lambda entry, **how: reads.append(entry) or reading.read(entry, **how))
    resumed = open_data(str(many))
    assert len(reads) <= 1500 - 28 * len(shards)
    monkeypatch.setenv("P2V_DATA", "elsewhere")
    assert open_data(str(many)).provenance.fingerprint == resumed.provenance.fingerprint


def test_two_commands_prepare_the_same_data_once(many):
    processes = [start("data", "preprocess", many) for _ in range(2)]
    errors = "".join(process.communicate()[1] for process in processes)
    assert [process.returncode for process in processes] == [0, 0]
    assert (errors.count("Preparing"), len(stores())) == (1, 1)


def test_a_damaged_store_is_rebuilt_and_a_newer_one_refused():
    fill(["."])
    p2v("data", "preprocess", "mine", "--name", "scans")
    path = Path("prepared/stores/scans.h5")
    with h5py.File(path, "r+") as file:
        file.attrs["format_version"] = 99
    assert "Upgrade p2v" in refusal("pretrain", "small", "--data", "scans")
    path.write_bytes(path.read_bytes()[:3000])
    assert "damaged" in refusal("pretrain", "small", "--data", "scans")
    assert len(open_data("mine").sizes) == 5


@pytest.mark.parametrize(
    "folders",
    [
        ["train/a", "train/b", "blind/a"],
        ["a/train", "a/later", "b/train", "b/later"],
        ["train", "valid", "invalid"],
        ["train/a", "test/a", "extra"],
        ["train_clean", "test_noisy"],
        [f"fold{fold}/{split}/{name}" for fold in (0, 1) for split in ("train", "test") for name in "ab"],
    ],
)
def test_a_folder_that_could_be_a_class_or_a_split_stops_the_command(folders):
    fill(folders, 2)
    assert "Name the splits train, val and test" in refusal("data", "preprocess", "mine")


@pytest.mark.parametrize(
    "names",
    [
        ("parts_train.npz", "parts_test.npz"),
        ("TrainSet1.npz", "holdout.npz"),
        ("parts.npz", "parts_test.npz"),
        ("train_10k.npz", "test_hard.npz"),
    ],
)
def test_splits_in_the_names_of_files(names):
    Path("mine").mkdir()
    for name, count in zip(names, (9, 4)):
        np.savez(f"mine/{name}", points=lookalikes.points(count, 50, 3), label=np.arange(count) % 2)
    assert sizes(open_data("mine")) == {"train": 9, "test": 4}


def test_a_class_spelled_two_ways_is_not_scored_as_wrong():
    fill(["train/chair", "train/lamp", "test/chairs", "test/lamp"], 2)
    message = refusal("finetune", "small-classification", "--scratch", "--data", "mine")
    assert "chair only for training, and chairs only for scoring" in message


def test_tables_and_other_files_are_left_out_by_name():
    fill(["a", "b"], 20)
    random = np.random.default_rng(0)
    np.savetxt("mine/labels.csv", random.random((90, 3)), delimiter=",")
    np.savetxt("mine/weights.csv", random.random((40, 3)), delimiter=",")  # a row per shape
    np.savetxt("mine/sizes.csv", random.random((90, 3)), delimiter=",", header="id,mass,volume", comments="")
    lookalikes.write("mine/a/bracket.IPT", "a native CAD file")
    said = p2v("data", "preprocess", "mine").stderr
    assert "40 shapes" in said and ".ipt (bracket.IPT)" in said and "labels.csv, sizes.csv and 1 more" in said


def test_a_shape_as_a_folder_of_columns():
    for number in range(3):
        save(f"mine/train/scene{number}/coord.npy", points := cloud(number=number))
        save(f"mine/train/scene{number}/normal.npy", points[::-1])
        save(f"mine/train/scene{number}/segment.npy", (points[:, 1] > 0.5).astype(np.int16))
    store = open_data("mine")
    assert (len(store.sizes), store.schema.classes, store.schema.parts) == (3, [], [0, 1])


def test_a_labelled_file_without_a_class_gives_its_parts_to_no_class():
    for name, first in (("a/0", 0), ("b/0", 2), ("loose", 5)):
        np.savez(
            save(f"mine/{name}.npy", cloud()).with_suffix(".npz"),
            xyz=cloud(number=first),
            label=first + np.arange(200) % 2,
        )
        Path(f"mine/{name}.npy").unlink()
    schema = open_data("mine").schema
    assert (schema.parts, schema.class_parts) == ([0, 1, 2, 3], [[0, 1], [2, 3]])


def test_only_preprocess_changes_a_named_data_set(trained):
    fill(["chair", "lamp"])
    p2v("data", "preprocess", "mine", "--name", "lab")
    before = open_data("lab").provenance
    for data in ("mine", "lab"):
        assert "z up" in p2v("eval", trained / "classifier", "--data", data, "--up", "z").stderr
    assert open_data("lab").provenance == open_data("mine").provenance == before
    p2v("data", "preprocess", "mine", "--up", "z")
    assert open_data("lab").schema.up == "z"
    told, implied = (p2v_json("predict", trained / "classifier", "mine/lamp/0.npy", *up) for up in (["--up", "z"], []))
    assert told == implied


def test_a_name_follows_its_folder_and_only_changed_files_are_read(monkeypatch):
    fill(["a", "b"])
    p2v("data", "preprocess", "mine", "--name", "lab")
    save("mine/a/0.npy", cloud("lamp"))
    save("mine/b/new.npy", cloud("mug"))
    Path("mine/b/1.npy").unlink()
    reads = []
    with monkeypatch.context() as patch:
        patch.setattr(keeping, "read", lambda entry, **how: reads.append(entry.name) or reading.read(entry, **how))
        updated = open_data("lab")
    assert reads == ["a/0.npy", "b/new.npy"]
    shutil.copytree("mine", "fresh")
    assert updated.provenance.fingerprint == open_data("fresh").provenance.fingerprint
    shutil.rmtree("mine")
    assert len(open_data("lab").sizes) == 10


def test_a_folder_is_never_found_from_another_directory(monkeypatch):
    fill(["."])
    p2v("data", "preprocess", "mine")
    Path("elsewhere").mkdir()
    monkeypatch.chdir("elsewhere")
    assert "There is no file, folder or data set mine" in refusal("pretrain", "small", "--data", "mine")


def test_odd_files_and_names_do_not_stop_the_rest(trained):
    fill(["a", os.fsdecode(b"caf\xe9")], 3)
    os.mkfifo("mine/a/pipe.xyz")
    Path("mine/a/loop.npy").symlink_to("loop.npy")
    Path("mine/a/up").symlink_to("..")
    save(f"mine/a/{'n' * 251}.npy", cloud("lamp"))
    said = p2v("data", "preprocess", "mine", status=3).stderr
    assert "pipe.xyz is a pipe" in said and "loop.npy cannot be opened" in said
    scores = p2v_json("finetune", "small-classification", "--scratch", "--data", "mine", *TOY, "--epochs", 1)
    assert list(scores["per_class"]) == ["a", "caf\\xe9"]
    answers = p2v_json("predict", trained / "segmenter", "mine", status=3)
    assert sum(Path(answer.get("output", "?")).exists() for answer in answers) == 7
    for path in ("mine/a/pipe.xyz", "mine/a/loop.npy"):
        assert path in refusal("data", "preprocess", path)


def test_splits_in_lists_and_in_a_stack():
    fill(["a", "b"])
    lookalikes.write("mine/test.txt", "a/0.npy\r\n.\\b\\3 1\r\n")
    store = open_data("mine")
    assert [store.names[row] for row in store.splits["test"]] == ["a/0.npy", "b/3.npy"]
    lookalikes.write("mine/test.txt", "0.npy\n")
    assert "could be several files" in refusal("data", "preprocess", "mine")
    np.savez("stack.npz", X=lookalikes.points(9, 50, 3), y=np.arange(9) % 2, split=["Train"] * 6 + ["test"] * 3)
    assert (sizes(open_data("stack.npz")), open_data("stack.npz").schema.classes) == (
        {"train": 6, "test": 3},
        ["0", "1"],
    )


def test_clouds_with_the_names_of_tables_and_links_to_class_folders():
    for number in range(6):
        save(f"mine/{'ab'[number % 2]}/scan{number}_labels.txt", cloud(number=number))
    np.savetxt("mine/train_labels.csv", np.arange(120).reshape(40, 3) ** 2 % 7, delimiter=",")
    Path("mine/0-current").symlink_to("b")
    store = open_data("mine")
    assert (len(store.sizes), store.schema.classes) == (6, ["a", "b"])


def test_labels_beside_a_stack_and_arrays_in_groups():
    save("mine/train_points.npy", lookalikes.points(6, 50, 3))
    save("mine/train_labels.npy", np.arange(6) % 3)
    with h5py.File("mine/one.h5", "w") as file:
        file.update({"scan/points": cloud(), "scan/normals": cloud(), "scan/label": 7})
    assert open_data("mine").schema.classes == ["0", "1", "2", "7"]


@pytest.mark.parametrize("method", ["DEFLATED", "BZIP2", "LZMA", "ZSTANDARD"])
def test_a_damaged_archive_is_named_however_it_was_compressed(method):
    with zipfile.ZipFile("parts.zip", "w", getattr(zipfile, f"ZIP_{method}")) as archive:
        archive.writestr("a.xyz", "\n".join(f"{x} {y} {z}" for x, y, z in cloud()))
    with Path("parts.zip").open("r+b") as file:
        file.seek(40)
        file.write(b"\xff" * 30)
    assert "Fetch it again" in refusal("data", "preprocess", "parts.zip")
