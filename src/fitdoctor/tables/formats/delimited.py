"""CSV and its relatives. One pass indexes the chunks and selects the quoting; batches then load independently."""

import csv
import re
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from itertools import groupby

import numpy as np
import polars as pl

from fitdoctor.errors import InputError
from fitdoctor.tables.batch import Loader, NoRowsError, NumericDtypes, RawBatch, ReadOptions, concat_batches
from fitdoctor.tables.formats.dialect import SAMPLE_LINE_COUNT, Dialect
from fitdoctor.tables.formats.text import Chunk, Decoder, LineReader, TextFile, merge_chunks, slice_chunk
from fitdoctor.tables.layout import Grid, Layout, detect_layout
from fitdoctor.tables.limits import MAX_CELL_LENGTH, check_shape
from fitdoctor.tables.parsers.numbers import find_code_reason

_DECIMAL_POINT = re.compile(r"\b0\.\d|\d{4}\.\d|\.\d\d?\b|\.\d{4}")
"""A point that cannot be a thousands separator."""
_MIN_EDGE_LINES = 30
"""The lines at each end of a file, at least, that are inspected for a header or a footer."""


class _QuotingError(InputError):
    """The text is invalid under a dialect's quoting."""


@dataclass
class _ChunkIndex:
    """The chunks of a file under one dialect. Each starts and ends at a record boundary."""

    text: TextFile
    dialect: Dialect
    chunks: list[Chunk] = field(default_factory=list)
    non_blank_indices: list[int] = field(default_factory=list)
    irregular_lines: set[int] = field(default_factory=set)
    """The first line of each chunk that needs the `csv` module."""
    has_multiline_records: bool = False
    has_leading_zeros: bool = False
    """Some field starts with a zero and another digit. It is looked for only if the file is read whole."""

    def __post_init__(self) -> None:
        padding = f' \t\r\n"{self.dialect.delimiter}'.encode()
        for chunk, text in self.text.iter_chunks(self._count_complete_lines):
            if text[:1] not in padding or text.strip(padding):
                self.non_blank_indices.append(len(self.chunks))
            if not (self.has_leading_zeros or self.text.is_streamed):
                self.has_leading_zeros = _has_leading_zeros(text, self.dialect.delimiter)
            self.chunks.append(chunk)

    def _count_complete_lines(self, text: bytes, first_line: int, is_last: bool) -> int | None:
        text = self.dialect.normalize_spaces(text)
        if self.dialect.is_regular(text):
            return None
        records = text if is_last else _drop_open_record(text)
        if records and self.dialect.is_regular(records, allow_line_breaks=True):
            self.has_multiline_records = self.has_multiline_records or not self.dialect.is_regular(records)
            return None if len(records) == len(text) else records.count(b"\n")
        self.irregular_lines.add(first_line)
        reader, line_count = self.dialect.make_reader(text), 0
        try:
            for _ in reader:
                self.has_multiline_records |= reader.line_num > line_count + 1
                line_count = reader.line_num
        except csv.Error:
            # A record that fails on the last line may be completed by the next chunk.
            if not is_last and reader.line_num == text.count(b"\n"):
                return line_count
            raise _make_quoting_error(self.text.name, first_line + line_count) from None
        return None


def _drop_open_record(text: bytes) -> bytes:
    """Remove the lines after the last line break that has an even number of quotes before it."""
    size, quote_count = len(text), text.count(b'"')
    while quote_count % 2:
        line_start = text.rfind(b"\n", 0, text.rfind(b'"', 0, size)) + 1
        size, quote_count = line_start, quote_count - text.count(b'"', line_start, size)
    return text[:size]


def _has_leading_zeros(text: bytes, delimiter: str) -> bool:
    codes = np.frombuffer(b"\n" + text, np.uint8)
    previous = codes[:-2]
    is_field_start = (previous == ord(delimiter)) | (previous <= ord('"'))
    return bool((is_field_start & (codes[1:-1] == ord("0")) & (codes[2:] - ord("0") < 10)).any())


def _make_quoting_error(source_name: str, line: int) -> InputError:
    return _QuotingError(
        f"{source_name}, line {line}: a quote mark opens a cell and does not close it, or the cell is longer than the "
        f'limit of {MAX_CELL_LENGTH:,} characters. Inside a quoted cell, write a quote mark twice ("").'
    )


def _build_index(text: TextFile, dialect: Dialect) -> _ChunkIndex:
    """Index the file with the first quoting under which it is valid. Quotes are text if only that keeps lines whole."""
    errors, literal = [], replace(dialect, quoting="none")
    for quoting in ("standard", "padded", "backslash"):
        try:
            index = _ChunkIndex(text, replace(dialect, quoting=quoting))
        except _QuotingError as error:
            errors.append(error)
            continue
        is_literal = index.has_multiline_records and _has_uniform_lines(text, dialect, is_lenient=False)
        return _ChunkIndex(text, literal) if is_literal else index
    if _has_uniform_lines(text, dialect, is_lenient=True):
        return _ChunkIndex(text, literal)
    raise InputError(*errors[0].args)


def _has_uniform_lines(text: TextFile, dialect: Dialect, is_lenient: bool) -> bool:
    """Return whether all non-empty lines have one number of delimiters. If `is_lenient`, titles and one column pass."""
    delimiter, counts = dialect.delimiter.encode(), set()
    for chunk, data in text.iter_chunks():
        for number, line in enumerate(dialect.normalize_spaces(data).splitlines(), chunk.first_line):
            if line.strip(delimiter) and (delimiter in line or not is_lenient or number > SAMPLE_LINE_COUNT):
                counts.add(line.count(delimiter))
        if len(counts) > 1:
            return False
    return is_lenient or counts != {0}


@dataclass(frozen=True)
class _ChunkParser:
    """A picklable conversion of chunks to grids and batches."""

    decoder: Decoder
    dialect: Dialect
    irregular_lines: frozenset[int]

    def parse_chunk(self, data: bytes, chunk: Chunk, field_count: int | None = None) -> Grid:
        """Parse one chunk as text. By default, the expected `field_count` is that of its first line."""
        text, name = self._decode_chunk(data, chunk), self.decoder.source_name
        if chunk.first_line not in self.irregular_lines:
            field_count = field_count or text.partition(b"\n")[0].count(self.dialect.delimiter.encode()) + 1
            if grid := self._try_polars(text, chunk, [pl.String] * field_count):
                return grid
        try:
            return self.dialect.parse_irregular(text, name, chunk)
        except csv.Error:
            raise _make_quoting_error(name, chunk.first_line) from None

    def load_batch(
        self, layout: Layout, dtypes: NumericDtypes, chunks: list[Chunk], load_bytes: Callable[[], bytes]
    ) -> RawBatch:
        """Parse each run of regular chunks in one call, and any other chunk on its own."""
        data, batches = load_bytes(), []
        get_bytes = partial(slice_chunk, data, chunks[0])
        field_dtypes = [dtypes.get(layout.columns.get(index, ""), pl.String) for index in range(layout.field_count)]

        for is_irregular, group in groupby(chunks, lambda chunk: chunk.first_line in self.irregular_lines):
            run, grid = list(group), None
            if not is_irregular:
                merged = merge_chunks(run)
                text, merged = _trim_lines(self._decode_chunk(get_bytes(merged), merged), merged, layout)
                grid = self._try_polars(text, merged, field_dtypes)
                if not grid and dtypes:
                    grid = self._try_polars(text, merged, [pl.String] * layout.field_count)
            grids = [grid] if grid else (self.parse_chunk(get_bytes(chunk), chunk, layout.field_count) for chunk in run)
            batches += [_cast_numbers(layout.apply(grid), dtypes) for grid in grids]
        # Casting numbers back to text would change their spelling, so a column that has other values is read again.
        schemas = [batch.frame.schema for batch in batches] if len(batches) > 1 else []
        mixed_names = {name for name in dtypes if len({schema.get(name) for schema in schemas}) > 1}
        if mixed_names:
            dtypes = {name: dtype for name, dtype in dtypes.items() if name not in mixed_names}
            return self.load_batch(layout, dtypes, chunks, partial(bytes, data))
        return concat_batches(batches)

    def _decode_chunk(self, data: bytes, chunk: Chunk) -> bytes:
        return self.dialect.normalize_spaces(self.decoder.decode_lines(data, chunk.first_line))

    def _try_polars(self, text: bytes, chunk: Chunk, dtypes: Sequence[type[pl.DataType]]) -> Grid | None:
        return self.dialect.parse_regular(text, self.decoder.source_name, chunk, dtypes)


class DelimitedReader(LineReader):
    def __init__(self, text: TextFile, dialect: Dialect, options: ReadOptions) -> None:
        super().__init__(text)
        index = _build_index(text, dialect)
        if not index.non_blank_indices:
            raise NoRowsError(f"{text.name} is empty.")
        self._parser = _ChunkParser(text.decoder, index.dialect, frozenset(index.irregular_lines))
        head, tail = _select_edges(index)
        edges = _concat_grids(list(self._iter_grids(head + tail)))
        layout, notes = detect_layout(edges, options, partial(self._iter_grids, index.chunks))
        # The chunks between the edges were not inspected, so none of them can be part of the footer.
        self._layout = replace(layout, stop_row=max(layout.stop_row, tail[0].first_line)) if tail else layout
        self.notes += notes
        self._has_leading_zeros = index.has_leading_zeros
        chunks = [
            chunk
            for chunk in index.chunks
            if self._layout.start_row - chunk.line_count < chunk.first_line < self._layout.stop_row
        ]
        self._set_chunks(chunks, list(layout.columns.values()))

    def iter_loaders(self, chunk_ranges: Sequence[range], dtypes: NumericDtypes) -> Iterator[Loader]:
        for chunks, load_bytes in self._iter_ranges(chunk_ranges):
            irregular_lines = self._parser.irregular_lines.intersection(chunk.first_line for chunk in chunks)
            parser = replace(self._parser, irregular_lines=irregular_lines)
            yield partial(parser.load_batch, self._layout, dtypes, chunks, load_bytes)

    def select_numeric_dtypes(self, text_sample: pl.DataFrame, can_parse: Callable[[str, int], bool]) -> NumericDtypes:
        """Return the columns whose sample has only plain numbers, so that a whole read can parse them directly."""
        dtypes: dict[str, type[pl.DataType]] = {}
        floats, integers = (text_sample.cast(dtype, strict=False) for dtype in (pl.Float64, pl.Int64))
        for index, (values, as_float, as_integer) in enumerate(zip(text_sample, floats, integers, strict=True)):
            if not can_parse(values.name, index) or not values.count() or as_float.count() < values.count():
                continue
            text = " ".join(filter(None, values.head(20).to_list()))
            if as_integer.count() == values.count():
                if not self._has_leading_zeros and "+" not in text:
                    dtypes[values.name] = pl.Int64
            # Only short, unsigned decimals can be codes, such as the versions 1.1 and 1.10.
            elif _DECIMAL_POINT.search(text) and (re.search(r"-|\.\d{4}", text) or not find_code_reason(values)):
                dtypes[values.name] = pl.Float64
        return dtypes

    def _iter_grids(self, chunks: list[Chunk]) -> Iterator[Grid]:
        for chunk, load_bytes in zip(chunks, self._text.iter_byte_loaders(chunks), strict=True):
            yield self._parser.parse_chunk(load_bytes(), chunk)


def _trim_lines(text: bytes, chunk: Chunk, layout: Layout) -> tuple[bytes, Chunk]:
    """Remove the header and the footer from a regular chunk, since they would not parse as numbers."""
    start = max(layout.start_row, chunk.first_line)
    stop = int(min(layout.stop_row, chunk.first_line + chunk.line_count))
    if footer_length := chunk.first_line + chunk.line_count - stop:
        text = text.rsplit(b"\n", footer_length + text.endswith(b"\n"))[0] + b"\n"
    text = text.split(b"\n", start - chunk.first_line)[-1]
    return text, chunk._replace(first_line=start, line_count=stop - start)


def _select_edges(index: _ChunkIndex) -> tuple[list[Chunk], list[Chunk]]:
    """Return the chunks at the start and at the end of the data, past any number of empty rows around it.

    If the two meet, all are in the first list.
    """
    chunks, non_blank = index.chunks, index.non_blank_indices
    lines_per_chunk = np.mean([chunks[chunk_index].line_count for chunk_index in non_blank])
    count = min(len(non_blank), 2 + int(_MIN_EDGE_LINES / lines_per_chunk))
    start, head_stop = max(0, non_blank[0] - 1), non_blank[count - 1] + 1
    tail_start, stop = non_blank[-count], non_blank[-1] + 2
    return (chunks[start:stop], []) if tail_start <= head_stop else (chunks[start:head_stop], chunks[tail_start:stop])


def _concat_grids(grids: list[Grid]) -> Grid:
    frames = [grid.batch.frame for grid in grids]
    check_shape(sum(map(len, frames)), max(frame.width for frame in frames), grids[0].batch.source_name)
    row_numbers = np.concatenate([grid.batch.row_numbers for grid in grids])
    batch = replace(grids[0].batch, frame=pl.concat(frames, how="diagonal"), row_numbers=row_numbers)
    return Grid(batch, np.concatenate([grid.field_counts for grid in grids]))


def _cast_numbers(batch: RawBatch, dtypes: NumericDtypes) -> RawBatch:
    """Cast the text columns in `dtypes` that hold only numbers, as the CSV parser would have."""
    if not dtypes:
        return batch
    columns = batch.frame.get_columns()
    for index, values in enumerate(columns):
        if values.dtype == pl.String and values.name in dtypes:
            numbers = values.cast(dtypes[values.name], strict=False)
            if numbers.count() == (values != "").sum():
                columns[index] = numbers
    return replace(batch, frame=pl.DataFrame(columns))
