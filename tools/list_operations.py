"""Rewrite the table in docs/operations.md from the frontend's rules."""

import itertools
from pathlib import Path

from tilax.frontend.converter import RULES

PAGE = Path(__file__).parent.parent / "docs" / "operations.md"
HEADER = "| Element types | Primitives |\n|---|---|\n"
_WORDS = {"plain": "real", "complex": "complex", "key": "keys"}


def table() -> str:
    """JAX's primitives, grouped by the kinds of array that they take. Tilax's own are left out."""

    def kinds(name: str) -> list[int]:
        return [n for n, kind in enumerate(_WORDS) if (name, kind) in RULES]

    names = sorted({name for name, _ in RULES if not name.startswith("tilax_")})
    words, rows = list(_WORDS.values()), []
    for found, group in itertools.groupby(sorted(names, key=kinds), kinds):
        rows.append(f"| {', '.join(words[n] for n in found).capitalize()} | {', '.join(f'`{x}`' for x in group)} |\n")
    return HEADER + "".join(rows)


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text().partition(HEADER)[0] + table())
