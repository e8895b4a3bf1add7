"""Any input either raises InputError, or is read without a silently lost row or changed number."""

import bz2
import csv
import gzip
import io
import lzma
import os
import zipfile
from datetime import datetime

import numpy as np
import polars as pl
import pytest
import xlsxwriter
from hypothesis import given, settings
from hypothesis import strategies as st

from fitdoctor.errors import InputError
from fitdoctor.tables import TableEncoder, read_table
from fitdoctor.tables.formats import text as text_format
from fitdoctor.tables.formats.dialect import Dialect
from fitdoctor.tables.parsers.inference import TYPES

EXAMPLES = int(os.environ.get("FITDOCTOR_FUZZ", "0"))
seeded = settings(max_examples=EXAMPLES or 60, deadline=None, derandomize=not EXAMPLES, database=None)

TOKENS = [
    *"0019-+./:, $€%()'eaTé٣#\u00a0\u2212",
    *("NA", "inf", "1e308", "2021-03-04", "03/04/21", "12:30", "Jan", "pm", "kg", "1,234", "9" * 19, "true", "Q1"),
]
cells = st.lists(st.sampled_from(TOKENS), max_size=4).map("".join)
texts = st.lists(st.sampled_from([*TOKENS, *',,;;\t\n\n\n\r""\\\0|', "Total", "a,b\n", " 1:2", "sep="]), max_size=25)


def try_read(source, read=read_table, **options):
    try:
        return read(io.BytesIO(source) if isinstance(source, bytes) else source, **options)
    except InputError:
        return None


def format_csv(rows, **dialect):
    text = io.StringIO()
    csv.writer(text, **dialect).writerows(rows)
    return text.getvalue().encode()


def assert_encodable(table):
    X = TableEncoder(table.schema, sparse=False).fit_transform(table.frame)
    assert len(X) == table.frame.height == table.written.height > 0
    assert np.isfinite(X).all()


@seeded
@given(texts.map("".join), st.sampled_from(["utf-8", "utf-8", "utf-16", "cp1252"]))
def test_read_table_handles_any_text(text, encoding):
    if table := try_read(text.encode(encoding, "replace")):
        assert_encodable(table)


@seeded
@given(st.sampled_from(["a\n", "a,b\n", "a;b\n", ""]), texts.map("".join), st.sampled_from(["a\n1\n", "a,b\n1,x\n"]))
def test_schema_read_handles_any_text(header, text, first):
    schema = read_table(io.StringIO(first)).schema
    if table := try_read((header + text).encode(), schema.read):
        assert table.frame.height == table.written.height == len(table.raw.row_numbers) > 0


@seeded
@given(
    st.lists(cells, min_size=1, max_size=6), st.lists(cells, min_size=1, max_size=3), st.sampled_from([None, *TYPES])
)
def test_read_table_handles_any_column_and_type(first, later, declared_type):
    def make_file(values):
        return format_csv([("row", "v"), *enumerate(values)], delimiter=";")

    if table := try_read(make_file(first), header=True, types=declared_type and {"v": declared_type}):
        assert table.frame.height == len(first) or any("Skipped" in note for note in table.notes)
        assert_encodable(table)
        assert table.schema.read(io.BytesIO(make_file(first)), header=True).frame.equals(table.frame)
        try_read(make_file(later), table.schema.read)


@seeded
@given(st.lists(st.lists(st.one_of(cells, st.sampled_from(["Total", "# a", "x"])), min_size=3, max_size=3), max_size=8))
def test_read_table_accounts_for_every_row(rows):
    rows = [row for row in rows if "".join(row).strip()]
    if table := try_read(format_csv([["p", "q", "r"], *rows]), ignore=["1", "2", "3"]):
        skipped = sum(note.values["row_count"] for note in table.notes if note.code.startswith("skipped"))
        header = table.raw.has_header + any(note.code == "joined_header" for note in table.notes)
        assert table.frame.height + skipped + header == len(rows) + 1


@seeded
@given(
    st.lists(st.lists(st.text('ab,"\n ', max_size=4).map(str.strip), min_size=1, max_size=3), min_size=1, max_size=5),
    st.sampled_from([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]),
    st.sampled_from(["\n", "\r\n"]),
)
def test_dialect_parsers_invert_csv_writer(rows, quoting, ending):
    text, dialect = format_csv(rows, quoting=quoting, lineterminator=ending), Dialect(",")
    chunk = text_format.Chunk(0, len(text), 1, text.count(b"\n"))
    polars_grid = dialect.is_regular(text, allow_line_breaks=True) and dialect.parse_regular(
        text, "It", chunk, [pl.String] * len(rows[0])
    )
    for grid in filter(None, [dialect.parse_irregular(text, "It", chunk), polars_grid]):
        records = zip(grid.batch.frame.rows(), grid.field_counts, strict=True)
        assert [[cell or "" for cell in row[:field_count]] for row, field_count in records] == rows
        assert np.diff(grid.batch.row_numbers).tolist() == [1 + "".join(row).count("\n") for row in rows[:-1]]


@seeded
@given(
    st.lists(st.floats(allow_nan=False, allow_infinity=False) | st.integers(-(10**20), 10**20), min_size=1, max_size=8)
)
def test_read_table_never_rounds_silently(numbers):
    table = read_table(io.StringIO("v\n" + "\n".join(map(repr, numbers))))
    assert table.frame["v"].to_list() == numbers or "digits" in table.notes[0]
    assert_encodable(table)


@seeded
@given(st.lists(st.integers(-(10**11), 10**11), min_size=1, max_size=8), st.sampled_from([",.", ".,", " ,", "'."]))
def test_read_table_parses_currency_in_any_locale(cents, separators):
    translation = str.maketrans(",.", separators)
    text = "k;v\n" + "".join(f"a;{cent / 100:,.2f} €\n".translate(translation) for cent in cents)
    assert read_table(io.StringIO(text)).frame["v"].to_list() == [cent / 100 for cent in cents]


@seeded
@given(
    st.lists(st.datetimes(datetime(1971, 1, 1), datetime(2068, 1, 1)), min_size=1, max_size=5),
    st.sampled_from(["%Y-%m-%d", "%d/%m/%Y", "%m/%d/%Y", "%d.%m.%y", "%d-%b-%y", "%a, %d %B %Y", "%b %d, %Y"]),
    st.sampled_from(["", " %H:%M", " %I:%M:%S %p", " %H:%M:%S.%f UTC"]),
)
def test_read_table_parses_or_rejects_dates(timestamps, day, time):
    written = [timestamp.strftime(day + time) for timestamp in timestamps]
    if table := try_read({"v": written}):
        expected = [datetime.strptime(cell, day + time) for cell in written]
        actual = table.frame["v"].to_list()
        if "%y" in day:  # The century depends on the column's other values.
            actual, expected = ([value.strftime(day + time) for value in values] for values in (actual, expected))
        assert actual == expected or table.schema["v"].date_format == "ymd"


@seeded
@given(
    st.lists(st.tuples(st.integers(5, 12), st.integers(0, 3), st.one_of(cells, st.sampled_from(["007", "", "Total"])))),
    st.sampled_from(["", "Title\n\n"]),
    st.sampled_from(["", "\n", "Total,78,1.5,x\n", "\nSource: us\n", ",78,91.0,\n", "a,1\n", ",,,\n", ",,,\n,,,\n"]),
    st.booleans(),
    st.booleans(),
)
def test_read_table_is_independent_of_chunk_size(changes, title, footer, later, decimal_commas):
    rows = [["kind", "n", "x", "c"], *([f"k{row % 2}", row + 1, row + 1.5, "u\nv"] for row in range(12))]
    for row, column, cell in changes[:2]:
        rows[row][column] = cell
    rows[2] = [""] * 4 if later and title else rows[2]
    data = title.encode() + format_csv(rows) + footer.encode()
    data = data.replace(b",", b";").replace(b".", b",") if decimal_commas else data
    read = read_table({"kind": ["k0"], "n": [1], "x": [0.5]}).schema.read if later else read_table
    short = try_read(data, read)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(text_format, "CHUNK_BYTES", 16)
        patch.setattr(text_format, "MIN_CHUNK_LINES", 1)
        long = try_read(data, read)
    assert (long is None) == (short is None)
    if long:
        assert (long.frame.rows(), long.schema) == (short.frame.rows(), short.schema)
        assert sorted(long.notes) == sorted(short.notes)
        assert long.raw.row_numbers.tolist() == short.raw.row_numbers.tolist()


@pytest.mark.parametrize(("late", "number"), [("7,25", 7.25), ("1.234", 1234), ("1.234,5", 1234.5)])
def test_late_point_among_decimal_commas_separates_thousands(monkeypatch, late, number):
    monkeypatch.setattr(text_format, "CHUNK_BYTES", 64)
    table = read_table(io.StringIO("kind;x\n" + "a;2,5\n" * 300 + f"b;{late}\n"))
    assert table.frame["x"].to_list() == [2.5] * 300 + [number]
    assert table.schema["x"].decimal_separator == ","


def make_binary_files():
    text, frame = b"a,b\n" + b"1,x\n2,y\n" * 5, pl.DataFrame({"a": [1, 2], "b": ["x", "y"]})
    archive, workbook, parquet = io.BytesIO(), io.BytesIO(), io.BytesIO()
    with zipfile.ZipFile(archive, "w", zipfile.ZIP_DEFLATED) as zipped:
        zipped.writestr(zipfile.ZipInfo("a.csv"), text)
    with xlsxwriter.Workbook(workbook) as book:
        frame.write_excel(book)
    frame.write_parquet(parquet)
    libsvm = b"+1 1:0.5 3:2 # a\n-1 qid:2 2:1e-3\n"
    packed = [gzip.compress(text, mtime=0), bz2.compress(text), lzma.compress(text)]
    json_lines = frame.write_ndjson().encode()
    return [
        *packed,
        libsvm,
        json_lines,
        frame.write_ipc(None).getvalue(),
        *(file.getvalue() for file in (archive, workbook, parquet)),
    ]


@seeded
@given(st.sampled_from(make_binary_files()), st.floats(0, 1), st.binary(max_size=3), st.sampled_from([0, 1, 3, 10**6]))
def test_read_table_handles_corrupt_binary_file(data, position, inserted, removed):
    index = int(position * len(data))
    if table := try_read(data[:index] + inserted + data[index + removed :]):
        assert_encodable(table)
