"""The dialect of a CSV file, and its records as a grid of text.

The standard library's `csv` module defines the meaning of every file. Polars, which is several times as fast, parses
the chunks on which the two agree: those that hold only complete RFC 4180 records of the expected length.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import groupby, islice, zip_longest
from typing import Any, Literal

import numpy as np
import polars as pl

from fitdoctor.tables.batch import RawBatch, ReadOptions
from fitdoctor.tables.formats.text import Chunk, count_byte
from fitdoctor.tables.layout import Grid
from fitdoctor.tables.limits import MAX_CELL_LENGTH, check_shape
from fitdoctor.tables.names import generate_names, normalize_name

type Quoting = Literal["standard", "padded", "backslash", "none"]

DELIMITERS = ",;\t|"
RARE_DELIMITERS = "\x01~^"
_NO_DELIMITER = "\x1f"
SAMPLE_LINE_COUNT = 60


@dataclass(frozen=True)
class Dialect:
    delimiter: str
    """One character. A space stands for any run of spaces and tabs."""
    quoting: Quoting = "standard"
    """With "padded", spaces may follow a closing quote. With "none", quotes are text."""
    is_wrapped: bool = False
    """Each line is one quoted cell that holds a record. Excel saves so a file whose delimiter it did not recognize."""

    def normalize_spaces(self, text: bytes) -> bytes:
        """Reduce aligned columns to single spaces. NumPy's `savetxt` starts its header with "# "."""
        if self.delimiter != " ":
            return text
        return b"".join(b" ".join(line.removeprefix(b"# ").split()) + b"\n" for line in text.splitlines())

    def make_reader(self, text: bytes, *, strict: bool = True) -> Any:
        csv.field_size_limit(max(csv.field_size_limit(), 2 * MAX_CELL_LENGTH))
        decoded = text.decode().replace("\r\n", "\n")
        if self.is_wrapped:
            decoded = "".join("".join(row) + "\n" for row in csv.reader(io.StringIO(decoded)))
        if self.quoting == "padded":
            decoded = re.sub(rf'(?m)" +(?={re.escape(self.delimiter)}|$)', '"', decoded)
        return csv.reader(
            io.StringIO(decoded),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_NONE if self.quoting == "none" else csv.QUOTE_MINIMAL,
            escapechar="\\" if self.quoting == "backslash" else None,
            skipinitialspace=self.delimiter != " " and self.quoting != "none" and '"' in decoded,
            strict=strict,
        )

    def is_regular(self, text: bytes, allow_line_breaks: bool = False) -> bool:
        """Return whether Polars reads `text` as the `csv` module does. Cells may span lines if `allow_line_breaks`."""
        if self.is_wrapped or (self.quoting == "backslash" and b"\\" in text):
            return False
        if self.quoting == "none" or b'"' not in text:
            return True
        # Each run of quoted text must fill a field.
        inside_field = b"[^\\r\\n%s]" % re.escape(self.delimiter.encode())
        quoted = rb'"[^"]*+"' if allow_line_breaks else rb'"[^"\n]*+"'
        return bool(
            re.fullmatch(rb'(?:[^"]*+(?<!%s)(?:%s)++(?!%s))*+[^"]*+' % (inside_field, quoted, inside_field), text)
        )

    def parse_regular(
        self, text: bytes, source_name: str, chunk: Chunk, dtypes: Sequence[type[pl.DataType]]
    ) -> Grid | None:
        """Parse regular text with Polars. Return None unless every record has one valid field for each dtype."""
        check_shape(chunk.line_count, len(dtypes), source_name)
        try:
            frame = pl.read_csv(
                text,
                has_header=False,
                separator=self.delimiter,
                quote_char='"' if self.quoting != "none" and b'"' in text else None,
                schema=dict(zip(generate_names(len(dtypes)), dtypes, strict=True)),
            )
        except pl.exceptions.PolarsError, OSError:
            return None
        row_numbers = chunk.first_line + np.arange(frame.height)
        if frame.height != chunk.line_count:
            break_counts = _count_in_cells(frame, "\n")
            if frame.height + break_counts.sum() != chunk.line_count:
                return None
            row_numbers += break_counts.cumsum() - break_counts
            if b"\r" in text:
                frame = frame.with_columns(pl.col(pl.String).str.replace_all("\r\n", "\n", literal=True))
        # Polars pads a short record silently, and accepts a delimiter at the very end.
        if frame.to_series(-1).has_nulls() or text.endswith(self.delimiter.encode()):
            quoted_count = _count_in_cells(frame, self.delimiter).sum() if b'"' in text else 0
            if count_byte(text, ord(self.delimiter)) - quoted_count != frame.height * (frame.width - 1):
                return None
        batch = RawBatch(frame, source_name, row_numbers, delimiter=self.delimiter)
        return Grid(batch, np.full(frame.height, frame.width))

    def parse_irregular(self, text: bytes, source_name: str, chunk: Chunk) -> Grid:
        """Parse any text with the `csv` module."""
        reader, rows, line_offsets = self.make_reader(text), [], [0]
        for row in reader:
            rows.append(row)
            line_offsets.append(reader.line_num)
        field_counts = np.fromiter(map(len, rows), dtype=np.int64).clip(1)
        width = int(field_counts.max(initial=1))
        check_shape(len(rows), width, source_name)
        columns = list(zip_longest(*rows)) or [(None,) * len(rows)]
        frame = pl.DataFrame(columns, schema=dict.fromkeys(generate_names(width), pl.String), orient="col")
        row_numbers = chunk.first_line + np.array(line_offsets[:-1], dtype=np.int64)
        return Grid(RawBatch(frame, source_name, row_numbers, delimiter=self.delimiter), field_counts)


def _count_in_cells(frame: pl.DataFrame, character: str) -> np.ndarray:
    """Return how often `character` occurs in the text cells of each row."""
    counts = frame.select(pl.col(pl.String).str.count_matches(character, literal=True))
    return counts.sum_horizontal().to_numpy().astype(np.int64) if counts.width else np.zeros(frame.height, np.int64)


def detect_dialect(head: str, options: ReadOptions) -> Dialect:
    """Detect the delimiter from the first lines of a file. The quoting depends on all of the file."""
    lines = list(islice(filter(str.strip, map(re.Match.group, re.finditer(r"[^\r\n]+", head))), SAMPLE_LINE_COUNT))
    if declaration := re.fullmatch(r'(?i)"?sep=([^"\0])"?\W*', "".join(lines[:1])):
        return Dialect(declaration[1] if declaration[1].isascii() else ",")
    names = options.expected_names if options.keep_all_rows else ()
    if len(names) == 1 and normalize_name("".join(lines[:1]).strip('" ')) == normalize_name(names[0]):
        return Dialect(_NO_DELIMITER)
    delimiter = _detect_delimiter(lines)
    cells = [row[0] for row in _iter_rows(lines, ",") if len(row) == 1]
    header = re.fullmatch(r"[^\W\d][^,;]*([,;])\S.*", cells[0]) if len(cells) == len(lines) > 1 else None
    if header and all(line.startswith('"') for line in lines) and all(header[1] in cell for cell in cells):
        return replace(Dialect(_detect_delimiter(cells)), is_wrapped=delimiter == ",")
    return Dialect(delimiter)


def _iter_rows(lines: list[str], delimiter: str) -> Iterator[list[str]]:
    with suppress(csv.Error):
        yield from islice(Dialect(delimiter).make_reader("\n".join(lines).encode(), strict=False), SAMPLE_LINE_COUNT)


def _detect_delimiter(lines: list[str]) -> str:
    """Select the delimiter with the longest run of equally long records. Decimal commas do not split the header."""
    scores = {}
    for delimiter in filter("".join(lines).__contains__, DELIMITERS + RARE_DELIMITERS):
        rows = list(_iter_rows(lines, delimiter))
        run_length = max((len(list(run)) for count, run in groupby(map(len, rows)) if count > 1), default=0)
        if delimiter in RARE_DELIMITERS:
            is_plausible = run_length == len(rows) > 1
        else:
            is_plausible = 2 * sum(len(row) > 1 for row in rows) >= len(rows) or min(map(len, rows[-2:])) > 1
        if is_plausible and run_length:
            # With the wrong delimiter, quotes or the right delimiter remain in the cells.
            is_clean = [not re.search(r'[;\t|"]|(?<!\d),(?! )|,(?![\d ])', cell) for row in rows for cell in row[:20]]
            scores[delimiter] = (run_length / len(rows), np.mean(is_clean), delimiter != ",")
    if scores:
        return max(scores, key=scores.__getitem__)
    field_counts = {len(re.findall(r'"[^"]*"|\S+', line)) for line in lines if not line.startswith("# ")}
    is_aligned = len(field_counts) == 1 and field_counts != {1}
    return " " if is_aligned and re.search(r"(^|\s)-?[\d.]+([eE][-+]?\d+)?(\s|$)", lines[-1]) else ","
