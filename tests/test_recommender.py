"""The recommender example: its reader, and that lazy AdamW is dense AdamW."""

import runpy
import types
from pathlib import Path

import pytest

example = types.SimpleNamespace(
    **runpy.run_path(Path(__file__).parents[1] / "examples" / "recommender.py")
)
ROWS = [(n % 4, 10 + n % 5, 0.5 * (1 + n % 9)) for n in range(12)]
CLEAN = "userId,movieId,rating\n" + "".join(f"{u},{i},{r}\n" for u, i, r in ROWS)
FORMS = {
    "clean": CLEAN,
    "decimal commas": CLEAN.replace(",", ";").replace(".", ","),
    "tabs and capitals": CLEAN.upper().replace(",", "\t"),
    "Windows": "\ufeff" + CLEAN.replace("\n", "\r\n"),
    "title and empty rows": "Ratings, 2024\n\n" + CLEAN.replace("\n", "\n,,\n\n"),
    "another order": "Stars,Item,User\n" + "".join(f"{r},i{i},u{u}\n" for u, i, r in ROWS),
    "ratings.dat": "".join(f"{u}::{i}::{r}::978300760\n" for u, i, r in ROWS),
}


@pytest.fixture
def read(tmp_path):
    def read(text, **options):
        (tmp_path / "ratings.csv").write_bytes(text.encode())
        return example.read_ratings(tmp_path / "ratings.csv", **options)

    return read


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(read, form):
    rows = zip(*(column.tolist() for column in read(FORMS[form])), strict=True)
    assert list(rows) == [(user, item - 10, rating) for user, item, rating in ROWS]


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (CLEAN + "1,2,good\n", "line 14"),
        (CLEAN + "1,2\n", "line 14 has no rating"),
        (CLEAN + "1,,2\n", "line 14 has no item"),
        (CLEAN + "Ann,1,2\nann,2,3\n", "'Ann' and 'ann' may be one id.*--exact-ids"),
        (CLEAN + "1,12.0,2\n", "'12' and '12.0' may be one id"),
        (CLEAN + '1,2,"1,234"\n', "line 14"),
        (CLEAN.replace("rating", "mark"), "no header.*--rating"),
        (CLEAN[:40], "at least 10"),
    ],
)
def test_a_bad_file_is_named_by_place(read, text, message):
    with pytest.raises(ValueError, match=message):
        read(text)


def test_an_id_is_one_however_its_letters_are_encoded(read):
    text = CLEAN + "José L,1,2\nJose\u0301 L,2,3\nJosé\u00a0L,3,4\n"
    assert read(text).users[-3:].tolist() == [4, 4, 4]
    assert read(text + "a,1,1\nA,1,1\n", exact_ids=True).users[-5:].tolist() == [4, 5, 6, 7, 8]


def test_too_little_memory_ends_in_one_line(tmp_path, monkeypatch, capsys):
    (tmp_path / "ratings.csv").write_text(CLEAN)
    monkeypatch.setattr(example.pd, "read_csv", lambda *_, **__: bytearray(2**60))
    with pytest.raises(SystemExit):
        example.main([str(tmp_path / "ratings.csv")])
    assert "ratings.csv: out of memory" in capsys.readouterr().err


def test_olu_ends_where_dense_adamw_does_and_sparse_adam_does_not():
    ratings = example.generate_ratings(8000, users=200, items=2000)
    dense, sparse, lazy = (
        example.train(name, ratings, epochs=2, width=8, batch=64).test
        for name in example.OPTIMIZERS
    )
    assert dense < 0.9 * ratings.values.std()
    assert lazy == pytest.approx(dense, rel=1e-5)
    assert sparse != pytest.approx(dense, rel=1e-3)
