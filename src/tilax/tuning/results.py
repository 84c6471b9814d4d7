"""The file of results. People edit and commit it, so a rewrite keeps whatever it does not understand."""

import fcntl
import json
import os
import re
import secrets
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tilax.backends.choices import CANDIDATES
from tilax.errors import Location, SetupError
from tilax.tuning.config import Config, is_storable

VERSION = 1
_OWN_FIELDS = ("arguments", "compiler", "microseconds", "candidates", "unfinished")
_CHOICES = {name: values for platform in CANDIDATES.values() for name, values in platform.items()}


class Key(NamedTuple):
    function: str
    device: str
    inputs: str


class _Object(dict[str, Any]):
    """A JSON object that knows where it starts."""

    line = 1


@dataclass
class _Document:
    path: Path
    root: dict[str, Any]
    text: str = ""
    encoding: str = "utf-8"

    def find(self, key: Key) -> dict[str, Any] | None:
        return next((entry for entry in self.root["results"] if _key(entry) == key), None)

    def encode(self) -> bytes:
        indent = re.search(r'^[ \t]+(?=")', self.text, re.MULTILINE)
        text = json.dumps(self.root, indent=indent[0] if indent else 2, ensure_ascii=False) + "\n"
        return text.replace("\n", "\r\n" if "\r\n" in self.text else "\n").encode(self.encoding, "backslashreplace")


def load(path: Path, key: Key) -> dict[str, Any] | None:
    return _read(path).find(key)


def save(path: Path, key: Key, fields: dict[str, Any]) -> None:
    """Replace one result. The file is read again under a lock, and appears by a rename."""
    path = Path(os.path.realpath(path))
    path.parent.mkdir(parents=True, exist_ok=True)
    with _locked(path.parent):
        document = _read(path)
        if (entry := document.find(key)) is None:
            document.root["results"].append(entry := key._asdict())
        elif "unfinished" in fields and "unfinished" not in entry and entry.get("candidates") == fields["candidates"]:
            return  # Another process has finished the same search.
        for name in set(_OWN_FIELDS) - fields.keys():
            entry.pop(name, None)
        entry.update(fields)
        draft = path.with_name(f".{path.name}.{secrets.token_hex(8)}")
        try:
            with draft.open("xb") as file:
                file.write(document.encode())
                file.flush()
                os.fsync(file.fileno())
            with suppress(FileNotFoundError):
                shutil.copymode(path, draft)
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def to_fields(config: Config) -> dict[str, Any]:
    return {"arguments": dict(config.arguments), "compiler": dict(config.compiler)}


def to_config(fields: dict[str, Any]) -> Config:
    return Config.of(fields["arguments"], {name: int(value) for name, value in fields.get("compiler", {}).items()})


def broken(
    path: Path, place: Any, cause: str, fix: str = "Mend it, or delete that result to search again."
) -> SetupError:
    """`place` is a line's number, or an object of the file."""
    line = place if isinstance(place, int) else getattr(place, "line", 1)
    return SetupError(f"The tuning file {path} cannot be used.", Location(str(path), line), cause=cause, fix=fix)


@contextmanager
def _locked(folder: Path) -> Iterator[None]:
    """Locking the folder leaves no file behind, and outlasts the rename."""
    descriptor = os.open(folder, os.O_RDONLY)
    try:
        fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
    finally:
        os.close(descriptor)


def _key(entry: dict[str, Any]) -> Key:
    return Key(*(entry[name] for name in Key._fields))


def _read(path: Path) -> _Document:
    try:
        data = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        data = b""
    except OSError as error:
        fix = "Give `file` the path of a file that you can read."
        raise SetupError(f"The tuning file {path} cannot be read.", cause=f"{error.strerror}.", fix=fix) from None
    encoding = json.detect_encoding(data)
    try:
        text = data.decode(encoding)
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise broken(path, line, f"Line {line} is not {encoding} text.", "Save the file as UTF-8.") from None
    root = _parse(path, text) if text.strip() else {"version": VERSION, "results": []}
    _check(path, root)
    return _Document(path, root, text, encoding)


def _parse(path: Path, text: str) -> Any:
    def starts() -> Iterator[int]:
        """The line on which each object opens, in the order in which they close."""
        line, opened = 1, []
        for token in re.finditer(r'"(?:[^"\\]|\\.)*"|[{}\n]', text):
            if token[0] == "\n":
                line += 1
            elif token[0] == "{":
                opened.append(line)
            elif token[0] == "}":
                yield opened.pop()

    lines = starts()

    def make(pairs: list[tuple[str, Any]]) -> _Object:
        made, names = _Object(pairs), [name for name, _ in pairs]
        made.line = next(lines)
        if len(made) < len(pairs):
            raise broken(path, made, f'This object has "{max(names, key=names.count)}" twice.', "Keep one of them.")
        return made

    try:
        return json.loads(text, object_pairs_hook=make)
    except json.JSONDecodeError as error:
        is_conflict = text.startswith(("<<<<<<<", "=======", ">>>>>>>"), error.pos)
        fix = (
            "Resolve the merge conflict." if is_conflict else "Mend the JSON, which has no comments or trailing commas."
        )
        raise broken(path, error.lineno, f"{error.msg}: line {error.lineno}, column {error.colno}.", fix) from None


def _check(path: Path, root: Any) -> None:
    fix = f'Write {{"version": {VERSION}, "results": [...]}}, or give `file` another path.'
    if not isinstance(root, dict) or "version" not in root:
        raise broken(path, root, 'It has no "version".', fix)
    if root["version"] != VERSION:
        cause = f"Its version is {json.dumps(root['version'])}, and this Tilax reads version {VERSION}."
        raise broken(path, root, cause, "Upgrade Tilax, or give `file` another path.")
    if not isinstance(root.get("results"), list):
        raise broken(path, root, '"results" must be a list.', fix)
    seen: dict[Key, int] = {}
    for number, entry in enumerate(root["results"]):
        where = f"results[{number}]"
        _check_config(path, entry, where, root)
        for name in Key._fields:
            if not isinstance(entry.get(name), str):
                raise broken(path, entry, f"{where}.{name} must be a string.")
        if (first := seen.setdefault(_key(entry), number)) != number:
            cause = f"{where} has the function, device and inputs of results[{first}]."
            raise broken(path, entry, cause, "Keep one of them.")
        if not isinstance(entry.get("unfinished", []), list):
            raise broken(path, entry, f"{where}.unfinished must be a list.")
        for position, tried in enumerate(entry.get("unfinished", [])):
            _check_config(path, tried, f"{where}.unfinished[{position}]", entry)


def _check_config(path: Path, fields: Any, where: str, parent: Any) -> None:
    if not isinstance(fields, dict):
        raise broken(path, parent, f"{where} must be an object.")
    arguments, compiler = fields.get("arguments"), fields.get("compiler", {})
    if not isinstance(arguments, dict) or not is_storable(list(arguments.values())):
        raise broken(path, fields, f"{where}.arguments must be an object of numbers, strings or lists of them.")
    if not isinstance(compiler, dict):
        raise broken(path, fields, f"{where}.compiler must be an object.")
    for name, value in compiler.items():
        if name not in _CHOICES:
            raise broken(path, compiler, f'{where}.compiler has "{name}". The choices are {", ".join(_CHOICES)}.')
        if isinstance(value, bool) or value not in _CHOICES[name]:
            cause = f"{where}.compiler.{name} is {json.dumps(value)}, and must be one of {list(_CHOICES[name])}."
            raise broken(path, compiler, cause)
