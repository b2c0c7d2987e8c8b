"""Tables as people save them, the kinds of their columns, and what is written back."""

import io

import numpy as np
import pandas as pd
import pytest

from iwae_dist.data.examples import read_examples
from iwae_dist.data.readers import read_sources
from iwae_dist.data.schema import infer_table_schema
from iwae_dist.data.source import wrap_data
from iwae_dist.data.table_writer import FilledTable
from iwae_dist.errors import UserError

ROWS = [["length", "count", "colour"]]
ROWS += [[f"{1.25 * n + 0.01:.2f}", str(n % 4), ["red", "grün", "blue"][n % 3]] for n in range(30)]
ROWS[3][0] = ROWS[5][1] = ROWS[7][2] = ""
EXPECTED = np.array([[1.25 * n + 0.01, n % 4, [2, 1, 0][n % 3]] for n in range(30)])
EXPECTED[2, 0] = EXPECTED[4, 1] = EXPECTED[6, 2] = np.nan


def format_rows(rows=ROWS, delimiter=",", missing="", decimal_mark=".", quote="", newline="\n"):
    lines = (
        delimiter.join(quote + (cell.replace(".", decimal_mark) or missing) + quote for cell in row) for row in rows
    )
    return "".join(line + newline for line in lines)


CLEAN = format_rows()
SAVED_FORMS = {
    "clean.csv": CLEAN.encode(),
    "tabs.tsv": format_rows(delimiter="\t").encode(),
    "german.csv": format_rows(delimiter=";", decimal_mark=",").encode(),
    "quoted-comma.csv": format_rows(decimal_mark=",", quote='"').encode(),
    "windows.csv": format_rows(newline="\r\n").encode("utf-8-sig"),
    "utf-16.txt": format_rows(delimiter="\t").encode("utf-16"),
    "latin-1.csv": CLEAN.encode("latin-1"),
    "no-header.csv": format_rows(ROWS[1:], ", ", "?").encode(),
    "decomposed.csv": CLEAN.replace("ü", "u\N{COMBINING DIAERESIS}", 1).encode(),
    "na.csv": format_rows(missing="NA").encode(),
    "title.csv": f"Survey of 2024\n\n{CLEAN}\nSource: a field station\n".encode(),
    "padded-title.csv": f"Survey of 2024,,\n,,\n{CLEAN}".encode(),
    "empty-rows.csv": CLEAN.replace("red\n", "red\n\n").encode(),
}


def read_file(tmp_path, name, content, overrides=None):
    (tmp_path / name).write_bytes(content)
    (source,) = read_sources(tmp_path / name).values()
    return read_examples(source, infer_table_schema(source, overrides, "auto"))


@pytest.mark.parametrize("name", SAVED_FORMS)
def test_saved_form_reads_as_the_clean_file_and_is_written_back_verbatim(name, tmp_path):
    examples = read_file(tmp_path, name, SAVED_FORMS[name])
    np.testing.assert_allclose(examples.source.array, EXPECTED)
    assert [column.kind for column in examples.schema.columns] == ["real", "integer", "categorical"]

    columns, suffix = dict(enumerate(examples.schema.columns)), ".csv" if name.endswith("csv") else ".tsv"
    values = np.tile([7.123, 3, 2], (30, 1))
    unchanged = FilledTable(examples.source.table, examples.rows, columns, values, np.zeros((30, 3), bool))
    assert unchanged.render(suffix) == SAVED_FORMS[name]
    filled = FilledTable(examples.source.table, examples.rows, columns, values, np.isnan(EXPECTED)).render(suffix)
    expected = np.where(np.isnan(EXPECTED), [7.12, 3, 2], EXPECTED)
    np.testing.assert_allclose(read_file(tmp_path, name, filled).source.array, expected)
    assert sum(a != b for a, b in zip(filled.splitlines(), SAVED_FORMS[name].splitlines(), strict=True)) == 3


def test_parquet_reads_as_the_csv(tmp_path):
    content = pd.read_csv(io.StringIO(CLEAN)).to_parquet()
    np.testing.assert_allclose(read_file(tmp_path, "table.parquet", content).source.array, EXPECTED)


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        ("", "is empty"),
        (CLEAN.replace("6.26,1,blue", "6.26,1,blue,9"), "line 7 has 4 fields"),
        (CLEAN.replace("6.26", '"6.26'), "line 7 has a misplaced or unclosed quote"),
        (CLEAN.replace("6.26", "6.2x"), "column 'length' .* row 5 has '6.2x'"),
        (CLEAN.replace("6.26", "inf"), "infinite value in row 5"),
        ("a\tb\n1,234\t2\n5,678\t3\n", "1,234 may be a decimal or a thousands mark"),
    ],
)
def test_bad_table_names_the_cause(content, cause, tmp_path):
    with pytest.raises(UserError, match=cause):
        read_file(tmp_path, "table.csv", content.encode())


def test_each_column_gets_its_kind():
    generator, count = np.random.default_rng(0), 200
    expected = {
        "real": ("real", generator.normal(size=count)),
        "rain": ("nonnegative", generator.normal(size=count).clip(0)),
        "age": ("integer", generator.integers(18, 90, count)),
        "grade": ("integer", generator.integers(1, 6, count)),
        "flag": ("binary", generator.random(count) < 0.5),
        "city": ("categorical", generator.choice(["a", "b", "c"], count)),
        "postcode": ("categorical", generator.choice(["01067", "10115", "80331"], count)),
        "row": ("ignore", np.arange(count)),
        "patient_id": ("ignore", generator.integers(0, 10**6, count)),
        "day": ("ignore", generator.choice(["2024-01-02", "2024-03-04", "2024-05-06"], count)),
        "name": ("ignore", [f"name {index}" for index in range(count)]),
    }
    source = wrap_data("x", pd.DataFrame({name: values for name, (_, values) in expected.items()}))
    kinds = {column.name: column.kind for column in infer_table_schema(source, None, "auto").columns}
    assert kinds == {name: kind for name, (kind, _) in expected.items()}

    columns = {column.name: column for column in infer_table_schema(source, "age:real,day:categorical", "auto").columns}
    assert (columns["age"].kind, columns["age"].decimals, len(columns["day"].categories)) == ("real", 0, 3)
    for overrides, cause in [("size:real", "names 'size'"), ("real:integer", "is not integer"), ("age", "must read")]:
        with pytest.raises(UserError, match=cause):
            infer_table_schema(source, overrides, "auto")


def test_later_table_is_matched_by_name_and_an_unseen_category_is_named(tmp_path):
    schema = read_file(tmp_path, "table.csv", CLEAN.encode()).schema
    frame = pd.DataFrame({"colour": ["red", "pink"], "extra": [0, 0], "count": [1, 2], "length": [0.5, 1.5]})
    source = read_examples(wrap_data("x", frame), schema).source
    np.testing.assert_array_equal(source.array, [[0.5, 1, 2], [1.5, 2, np.nan]])
    assert "'colour'" in source.notes[0] and "'pink'" in source.notes[0]
    with pytest.raises(UserError, match="lacks the column 'count'"):
        read_examples(wrap_data("x", frame.drop(columns="count")), schema)


def test_imputed_text_is_no_formula_and_observed_text_is_copied(tmp_path):
    examples = read_file(tmp_path, "table.csv", CLEAN.replace("red", "=1+1").encode())
    columns, values = dict(enumerate(examples.schema.columns)), np.tile([-1.5, 0, 0], (30, 1))
    table = FilledTable(examples.source.table, examples.rows, columns, values, np.isnan(EXPECTED))
    for suffix, delimiter in [(".csv", ","), (".tsv", "\t")]:
        rows = [line.split(delimiter) for line in table.render(suffix).decode().splitlines()[1:]]
        assert (rows[6][2], rows[0][2], rows[2][0]) == ("'=1+1", "=1+1", "-1.50")
