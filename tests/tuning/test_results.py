"""The file of results, as people edit it."""

import json
import os
from concurrent.futures import ThreadPoolExecutor

import pytest

from tilax.errors import SetupError
from tilax.tuning.results import Key, load, save

KEY = Key("f", "a CPU", "x=float32[8]")
ENTRY = {**KEY._asdict(), "arguments": {"block": 8}, "compiler": {"dot_depth": 128}, "note": "café {"}
ROOT = {"version": 1, "owner": "Zoë", "results": [ENTRY]}
TEXT = json.dumps(ROOT, indent=2, ensure_ascii=False) + "\n"
OTHER, FIELDS = KEY._replace(function="g"), {"arguments": {"block": 16}}


@pytest.fixture
def file(tmp_path):
    return tmp_path / "tuning.json"


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.parametrize(("newline", "indent", "sort_keys"), [("\n", 2, False), ("\r\n", "\t", True)])
def test_a_rewrite_only_adds(file, encoding, newline, indent, sort_keys):
    def encoded(root):
        return (json.dumps(root, indent=indent, ensure_ascii=False) + "\n").replace("\n", newline).encode(encoding)

    root = json.loads(json.dumps(ROOT, sort_keys=sort_keys))
    file.write_bytes(encoded(root))
    assert load(file, KEY) == ENTRY
    save(file, OTHER, FIELDS)
    root["results"].append(OTHER._asdict() | FIELDS)
    assert file.read_bytes() == encoded(root)


def test_a_new_result_keeps_notes_links_and_modes(file):
    file.write_text(TEXT)
    file.chmod(0o640)
    (link := file.with_name("link.json")).symlink_to(file)
    save(link, KEY, FIELDS)
    assert load(file, KEY) == KEY._asdict() | FIELDS | {"note": ENTRY["note"]}
    assert link.is_symlink() and file.stat().st_mode & 0o777 == 0o640


@pytest.mark.parametrize(
    ("old", "new", "line", "message"),
    [
        ('"f",', '"f"', 7, "column 7"),
        ('  "owner"', '<<<<<<< HEAD\n  "owner"', 3, "merge conflict"),
        ('"version": 1', '"version": 2', 1, "Its version is 2"),
        ('"version": 1,', "", 1, 'no "version"'),
        ('"device"', '"devise"', 5, r"results\[0\].device"),
        ('"block": 8', '"block": 8, "block": 4', 9, '"block" twice'),
        ('"block": 8', '"block": {}', 5, r"results\[0\].arguments"),
        ("dot_depth", "depth", 12, "The choices are dot_depth"),
        ("128", "-1", 12, "must be one of"),
        ("\n  ]", f",\n{json.dumps(ENTRY)}]", 17, r"of results\[0\]"),
    ],
)
def test_a_broken_file_is_named_and_left_alone(file, old, new, line, message):
    file.write_text(text := TEXT.replace(old, new))
    with pytest.raises(SetupError, match=message) as caught:
        save(file, OTHER, FIELDS)
    assert (caught.value.loc.file, caught.value.loc.line) == (os.path.realpath(file), line)
    assert file.read_text() == text


def test_an_interrupted_write_changes_nothing(file, monkeypatch):
    def interrupt(_):
        raise KeyboardInterrupt

    file.write_text(TEXT)
    monkeypatch.setattr(os, "fsync", interrupt)
    with pytest.raises(KeyboardInterrupt):
        save(file, OTHER, FIELDS)
    assert file.read_text() == TEXT and list(file.parent.iterdir()) == [file]


def test_concurrent_writers_lose_nothing(file):
    keys = [KEY._replace(inputs=str(n)) for n in range(40)]
    with ThreadPoolExecutor(8) as pool:
        list(pool.map(lambda key: save(file, key, FIELDS), keys))
    assert all(load(file, key) for key in keys)


def test_an_unfinished_search_does_not_replace_a_finished_one(file):
    save(file, KEY, FIELDS | {"candidates": {}})
    save(file, KEY, {"arguments": {"block": 1}, "candidates": {}, "unfinished": []})
    assert load(file, KEY)["arguments"] == FIELDS["arguments"]
