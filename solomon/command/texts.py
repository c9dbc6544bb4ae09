"""The text that the user named: files and folders, as running text or documents."""

import re
import warnings
from collections.abc import Iterator
from pathlib import Path

from solomon.command.encoding import Binary, decode
from solomon.command.tables import field_values

LIMIT = 200_000_000  # bytes, all files together
BREAKS = re.compile(r"[\r\n]+")
TABLES = (".csv", ".tsv", ".jsonl", ".ndjson", ".json")


def files_in(folder: Path, field: str | None) -> Iterator[Path]:
    """A folder's files in order of name, without hidden ones and without runs."""
    for path in sorted(folder.iterdir(), key=lambda path: path.name):
        if path.name.startswith("."):
            continue
        if path.is_dir():
            if not path.is_symlink() and not (path / "checkpoint.pt").exists():
                yield from files_in(path, field)
        elif field and path.suffix.lower() not in TABLES:
            warnings.warn(f"left out {path}, which is no table", stacklevel=1)
        elif path.is_file():
            yield path


def contents(names: list[str], field: str | None) -> Iterator[tuple[str, str]]:
    """Each file's name and text. Sizes are added up before anything is read."""
    paths: list[Path] = []
    for path in map(Path, names):
        if not path.exists():
            raise ValueError(f"{path} does not exist; check the name of the text")
        paths += files_in(path, field) if path.is_dir() else [path]
    too_large = ValueError(
        f"the text is over the limit of {LIMIT // 10**6} MB; use a part of it"
    )
    if sum(path.stat().st_size for path in paths) > LIMIT:
        raise too_large
    for path in paths:
        with path.open("rb") as file:
            data = file.read(LIMIT + 1)  # a pipe does not know its size
        if len(data) > LIMIT:
            raise too_large
        try:
            yield str(path), decode(data, str(path))
        except Binary:
            if path in map(Path, names):
                raise
            warnings.warn(f"left out {path}, which is binary", stacklevel=1)


def documents(values: list[str]) -> list[str]:
    """Each value on one line and without margins; empty ones are dropped."""
    return [BREAKS.sub(" ", value) for value in map(str.strip, values) if value]


def read_text(
    names: list[str], lines: bool = False, field: str | None = None
) -> str | list[str]:
    """Running text or, with `lines` or `field`, a list of documents."""
    parts: list[str] = []
    for name, text in contents(names, field):
        if not text or text.isspace():
            continue
        if field:
            parts += documents(field_values(text, field, name))
        elif lines:
            parts += documents(text.split("\n"))
        else:
            parts += ["\n", text] if parts and parts[-1][-1] != "\n" else [text]
    if not parts:
        where = ", ".join(names) + (f", field {field!r}," if field else "")
        raise ValueError(f"{where} is empty; give a file with text in it")
    return parts if lines or field else "".join(parts)
