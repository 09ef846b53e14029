"""The text of a CSV file: its separator, its header and its numbers."""

import csv
import dataclasses
import math
import re
from collections.abc import Callable, Iterator, Sequence
from itertools import islice
from pathlib import Path

import numpy as np

from .log import BadInput, require

SEPARATORS = ",;\t|"
HEAD = 100  # the rows that are searched for the header, and then judge what a column holds
CHUNK = 1000  # the rows that are held as text at once
WORDS = {"true": "1", "false": "0", "yes": "1", "no": "0"}
DECIMAL_COMMA = re.compile(r"(?![-+]?[1-9]\d{0,2},\d{3}$)[-+]?\d*,\d+([eE][-+]?\d+)?")  # not 1,234
SWAP_MARKS = str.maketrans(",.", ".,")


@dataclasses.dataclass(frozen=True)
class CsvFile:
    path: Path
    separator: str
    header_line: int
    names: list[str]
    decimal_comma: bool = False


def plain(name: str) -> str:
    """One spelling for `Obs 0`, `obs[0]` and `# obs_0`."""
    return re.sub(r"\W+", "_", name.lower()).strip("_")


def rows(path: Path, separator: str, after: int = 0) -> Iterator[tuple[int, list[str]]]:
    """The line number and cells of each row that is not empty."""
    with path.open(encoding="utf-8-sig", newline="") as file:
        reader = csv.reader(islice(file, after, None), delimiter=separator, skipinitialspace=True)
        for cells in reader:
            if any(map(str.strip, cells)):
                yield after + reader.line_num, cells


def head(file: CsvFile) -> list[list[str]]:
    return [cells for _, cells in islice(rows(file.path, file.separator, file.header_line), HEAD)]


def open_csv(path: Path, is_header: Callable[[list[str]], bool], decimal_comma: bool) -> CsvFile:
    """The header is the first of the rows with the most names, by whichever separator."""
    candidates = [
        CsvFile(path, separator, line, [plain(cell) for cell in cells])
        for separator in SEPARATORS
        for line, cells in islice(rows(path, separator), HEAD)
    ]
    require(candidates, f"{path} is empty")
    file = max(candidates, key=lambda file: (is_header(file.names), len(set(file.names) - {""})))
    require(len(file.names) > 1, f"{path} has no commas, semicolons or tabs between its columns")
    cells = [cell.strip() for row in head(file) for cell in row]
    require(cells, f"{path} has no rows below its header")
    commas = sum(bool(DECIMAL_COMMA.fullmatch(cell)) for cell in cells)
    points = sum(bool(re.fullmatch(r"[-+]?\d*\.\d+", cell)) for cell in cells)
    return dataclasses.replace(file, decimal_comma=decimal_comma or commas > points)


def parse(cell: str, decimal_comma: bool) -> list[float]:
    """A number, a truth value, or a list of them such as `[0.5, 2]` or `[0.5 2]`."""
    cell = cell.strip().lower().replace("−", "-")
    words = [cell.translate(SWAP_MARKS) if decimal_comma else cell]
    if cell.startswith("[") and cell.endswith("]"):  # as Python prints it, always with points
        words = re.findall(r"[^\[\],\s]+", cell)
    return [float(WORDS.get(word, word)) for word in words]


def numeric_names(file: CsvFile) -> list[str]:
    """The named columns, less those whose first rows hold only text or nothing."""
    number = re.compile(r"[-+−(\[\s]*([.,]?\d[^a-df-z:/]*|true|false|nan|inf)", re.IGNORECASE)
    first_rows = [dict(zip(file.names, cells, strict=False)) for cells in head(file)]
    return [
        name
        for name in filter(None, file.names)
        if any(number.fullmatch(row.get(name, "").strip()) for row in first_rows)
    ]


def numbers(file: CsvFile, name: str, cells: Sequence[str], lines: Sequence[int]) -> np.ndarray:
    """Some rows of one column, as (rows, size)."""
    try:  # plain numbers all at once, which is several times quicker than `parse`
        text = "\0".join(cells).translate(SWAP_MARKS).split("\0") if file.decimal_comma else cells
        column = np.fromiter(map(float, text), float, len(cells))
        if np.isfinite(column).all():
            return column[:, None]
    except ValueError:
        pass
    values: dict[str, list[float]] = {}
    for cell, line in zip(cells, lines, strict=True):
        if cell in values:
            continue
        try:
            values[cell] = parse(cell, file.decimal_comma)
        except ValueError:
            values[cell] = [math.nan]
        if not all(map(math.isfinite, values[cell])):
            raise BadInput(f"line {line}, column {name}: {complaint(cell, file.decimal_comma)}")
        if len(values[cell]) != len(values[cells[0]]):
            raise BadInput(
                f"line {line}, column {name}: the list's length differs from those above"
            )
    return np.array([values[cell] for cell in cells])


def complaint(cell: str, decimal_comma: bool) -> str:
    if not cell.strip():
        return "the cell is empty"
    problem = f"{cell[:40]!r} is not a finite number"
    if decimal_comma and "." in cell:
        return f"{problem} in a file with decimal commas: remove any thousands separators"
    if not decimal_comma and "," in cell:
        return f"{problem}: remove any thousands separators, or give --decimal-comma"
    return f"{problem}: write plain numbers, with no rows of units, totals or notes"


def read_columns(
    file: CsvFile, names: list[str], labels: list[str]
) -> tuple[dict[str, np.ndarray], np.ndarray]:
    """These columns, and each row's line. A label is replaced by a number that stands for it."""
    parts: dict[str, list[np.ndarray]] = {name: [] for name in names}
    for name in parts:
        require(file.names.count(name) == 1, f"two columns are named {name}")
    width = max(place for place, name in enumerate(file.names) if name) + 1
    all_rows, all_lines, codes = rows(file.path, file.separator, file.header_line), [], {"": 0}
    while chunk := list(islice(all_rows, CHUNK)):
        for line, cells in chunk:
            if len(cells) < width or any(map(str.strip, cells[len(file.names) :])):
                raise BadInput(
                    f"line {line} has {len(cells)} cells, but the header on line "
                    f"{file.header_line} has {width}: it starts with {cells[0][:40]!r}"
                )
        lines, table = zip(*chunk, strict=True)
        text = dict(zip(file.names, zip(*table, strict=False), strict=False))
        for name, column in parts.items():
            if name in labels:
                ids = [codes.setdefault(cell.strip(), len(codes)) for cell in text[name]]
                if 0 in ids:
                    raise BadInput(f"line {lines[ids.index(0)]}, column {name}: the cell is empty")
                column.append(np.array(ids)[:, None])
            else:
                column.append(numbers(file, name, text[name], lines))
        all_lines.append(np.array(lines))
    return {name: np.concatenate(parts.pop(name)) for name in list(parts)}, np.hstack(all_lines)
