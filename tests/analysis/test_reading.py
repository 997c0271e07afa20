import csv
import io
import zipfile

import numpy as np
import pandas as pd
import pytest

from olu.analysis.reading import limits, read_gradients

pytestmark = pytest.mark.filterwarnings("error")

VALUES = np.array([[0.125, -1.5], [-2.0, 3e-7], [0.0, 0.25], [1.75, -0.5]])
FRAME = pd.DataFrame(VALUES, columns=["a", "b"])
CLEAN = FRAME.to_csv(index=False)
BARE = FRAME.to_csv(index=False, header=False)
DAYS = pd.date_range("2024-01-05", periods=4)
METRICS = {
    name: [2.5, 1.5, 1.75, 0.5]
    for name in ("train/loss", "val_acc", "learning_rate", "lr-AdamW", "grad_norm", "_runtime")
}
WANDB = pd.DataFrame(
    {"trainer/global_step": range(4)}
    | {
        f"run-7 - {name}{twin}": column
        for name, column in FRAME.assign(_step=[0, 2, 4, 6]).items()
        for twin in ("", "__MIN", "__MAX")
    }
)


def saved(**options):
    text = io.StringIO()
    np.savetxt(text, VALUES, **options)
    return text.getvalue()


@pytest.fixture
def read(tmp_path):
    def read(content, name="g.csv", **options):
        path = tmp_path / name
        path.write_bytes(content.encode() if isinstance(content, str) else content)
        return read_gradients(path, **options)

    return read


FORMS = {
    "header": CLEAN,
    "no header": BARE,
    "decimal commas": FRAME.to_csv(index=False, sep=";", decimal=","),
    "decimal commas, no header": FRAME.to_csv(index=False, header=False, sep=";", decimal=","),
    "quoted decimal commas": FRAME.to_csv(index=False, decimal=","),
    "tabs and decimal commas": FRAME.to_csv(index=False, sep="\t", decimal=","),
    "semicolons and points": FRAME.to_csv(index=False, sep=";"),
    "byte-order mark": "\ufeff" + BARE,
    "Windows": CLEAN.replace("a,", "größe,").replace("\n", "\r\n").encode("cp1252"),
    "title": "Run 7; lr 0.01, seed 3\n\n" + CLEAN,
    "padded title": "Gradients,\nSeed,42\n,\n" + CLEAN,
    "title, no header": "Gradients of run 7\n" + BARE,
    "empty rows": "\n" + CLEAN.replace("\n", "\n\n , \n"),
    "margins": "".join(f",{line},\n" for line in CLEAN.splitlines()),
    "spaces": CLEAN.replace(",", " , "),
    "minus sign": CLEAN.replace("-", "\N{MINUS SIGN}"),
    "savetxt": saved(),
    "savetxt header": saved(header="a b", footer="end"),
    "savetxt settings": saved(header="lr 0.01 seed 3\na b", footer="took 1.5 s"),
    "numbered rows": FRAME.to_csv(index_label="#"),
    "savetxt commas": saved(header="a,b", delimiter=","),
    "layer names": CLEAN.replace("a,b", "0.weight,0.bias"),
    "numbered columns": pd.DataFrame(VALUES).to_csv(index=False),
    "pandas defaults": pd.DataFrame(VALUES).to_csv(),
    "pandas index": FRAME.to_csv(),
    "R": FRAME.to_csv(index_label=False),
    "step": FRAME.assign(STEP=[0, 10, 20, 30]).to_csv(index=False),
    "dates": FRAME.set_index(DAYS).to_csv(header=False),
    "German dates": FRAME.set_index(DAYS).to_csv(sep=";", decimal=",", date_format="%d.%m.%Y"),
    "times": FRAME.assign(when=DAYS + pd.Timedelta("1h")).to_csv(index=False),
    "units": FRAME.to_csv(index_label="step").replace("b\n", "b\n-,(m),[kg]\n"),
    "a comment below the header": FRAME.to_csv(index_label="step").replace("b\n", "b\n# x,y,z\n"),
    "code fence": f"```csv\n{CLEAN}```\n",
    "logged metrics": FRAME.assign(**METRICS).to_csv(index=False),
    "Weights & Biases": WANDB.to_csv(index=False, quoting=csv.QUOTE_ALL),
    "Weights & Biases in lower case": WANDB.to_csv(index=False).lower(),
    "remarks": FRAME.assign(note=["", "checked", "", ""]).to_csv(index=False),
}


@pytest.mark.parametrize("form", FORMS)
def test_every_form_gives_the_clean_result(read, form):
    assert read(FORMS[form]).values.tolist() == VALUES.tolist()


def test_left_out_columns_are_reported_and_can_be_chosen(read):
    assert read(FORMS["step"]).left_out == ["column 3 ('STEP')"]
    assert read(FORMS["step"], use=["step"]).values[:, 0].tolist() == [0, 10, 20, 30]
    assert read(FORMS["step"], ignore=["1"]).values.tolist() == VALUES[:, 1:].tolist()
    assert read("t,g\n0.5,1\n-0.5,2\n").values.shape == (2, 2)


LONG = np.random.default_rng(0).normal(size=(24, 2))
MONTH = pd.date_range("2023-12-25", periods=24)
HOURS = pd.date_range("2024-01-11 20:00", periods=24, freq="5h")
KEYS = {
    "step": {"step": np.arange(24) * 50},
    "from -1": {"step": np.arange(24) - 1},
    "thousands": {"step": [f"{500 * t:,}" for t in range(24)]},
    "TensorBoard": {"Wall time": 1.7e9 + 0.3 * np.arange(24), "Step": range(24)},
    "epoch and batch": {"epoch": np.arange(24) // 6, "batch": np.arange(24) % 6},
    "day and hour": {"date": HOURS.strftime("%Y-%m-%d"), "clock": HOURS.strftime("%H:%M")},
    "elapsed": {"Time (s)": np.arange(24) / 3},
    **{
        style: {"when": MONTH.strftime(style)}
        for style in ("%Y-%m-%d", "%d/%m/%Y", "%m/%d/%y", "%d.%m.%Y", "%d %b %Y", "%B %d, %Y")
    },
    "hours": {"when": HOURS.strftime("%d/%m/%Y %H:%M")},
}


@pytest.mark.parametrize("keys", KEYS)
@pytest.mark.parametrize("options", [{}, {"use": ["a", "b"]}, {"ignore": ["1"]}], ids=str)
def test_newest_first_gives_the_clean_result(read, keys, options):
    frame = pd.DataFrame({**KEYS[keys], "a": LONG[:, 0], "b": LONG[:, 1]})
    for rows in (frame, frame[::-1]):
        assert (read(rows.to_csv(index=False), **options).values == LONG).all()
    renumbered = frame[::-1].reset_index(drop=True).to_csv()
    assert (read(renumbered, **options).values == LONG).all()


def test_rows_in_other_orders(read):
    frame = pd.DataFrame(LONG, columns=["a", "b"])
    epochs = frame.assign(**KEYS["epoch and batch"])
    for text, options in [
        (frame.assign(step=range(24)).sort_values("a").to_csv(index=False), {}),
        (frame.set_index(MONTH).sort_values("b").to_csv(), {}),
        (epochs.sort_values("epoch", ascending=False, kind="stable").to_csv(index=False), {}),
        (frame[::-1].to_csv(), {}),
        (frame[::-1].to_csv(header=False), {"ignore": ["1"]}),
        (frame[::-1].to_csv(index=False), {"newest_first": True}),
        (frame.assign(step=range(24, 0, -1)).to_csv(index=False), {"newest_first": False}),
        # None of these is an order: a duration, a sample's number, a decay, a resumed run's steps.
        (frame.assign(time=abs(LONG[:, 0])).to_csv(index=False), {}),
        (frame.assign(idx=LONG[:, 0].argsort()).to_csv(index=False), {}),
        (frame.assign(lr=np.linspace(1, 0, 24)).to_csv(index=False), {}),
        (frame.assign(step=np.arange(24) % 15, time=range(24)).to_csv(index=False), {}),
    ]:
        assert (read(text, **options).values == LONG).all(), text
    steps = np.arange(24)[::-1]
    assert (read(npz(step=steps, g=LONG[::-1]), "g.npz").values == LONG).all()
    assert (read(npz(date=MONTH[::-1], g=LONG[::-1]), "g.npz", use=["g"]).values == LONG).all()
    assert (read(npy(np.c_[steps, LONG[::-1]]), "g.npy", ignore=["1"]).values == LONG).all()


@pytest.mark.parametrize("seed", range(40))
def test_random_tables_are_read_to_the_last_bit(read, seed):
    random = np.random.default_rng(seed)
    shape = random.integers(3, 300), random.integers(2, 6)
    values = random.normal(size=shape) * 10.0 ** random.integers(-30, 30, shape)
    values[2:] *= random.random(values[2:].shape) < random.choice([0.1, 1])
    frame = pd.DataFrame(values).add_prefix("w").rename_axis("step")
    indexed, newest_first = random.random(2) < 0.5
    text = (frame[::-1] if indexed and newest_first else frame).to_csv(
        sep=random.choice(list(",;\t| ")),
        decimal=random.choice(list(".,")),
        quoting=random.choice([csv.QUOTE_MINIMAL, csv.QUOTE_ALL]).item(),
        lineterminator=random.choice(["\n", "\r\n", "\n\n"]),
        index=indexed,
        header=bool(indexed or random.random() < 0.5),
    )
    assert read(random.choice(["", "My gradients:\n\n"]) + text).values.tolist() == values.tolist()


@pytest.mark.parametrize(
    ("text", "options", "expected"),
    [
        ("g\n0.5\n-1\n", {}, [[0.5], [-1]]),
        ("Wall time;Step;Value\n1700000000.5;0;0,5\n1700000001.5;1;-1\n", {}, [[0.5], [-1]]),
        ("1,-4\n5,0\n", {}, [[1, -4], [5, 0]]),
        ("step,loss\n0,0.5\n1,-1\n", {}, [[0.5], [-1]]),
        ("loss_grad,h__MAX\n0.5,2\n0.25,1\n", {}, [[0.5, 2], [0.25, 1]]),
        ('Title\n""\ng\n0.5\n-1\n', {}, [[0.5], [-1]]),
        ("my gradient\n-0,5\n1,25\n", {}, [[-0.5], [1.25]]),
        ("1,5\n-2,25\n", {"decimal": ","}, [[1.5], [-2.25]]),
        ("1,5\n-2,25\n", {"decimal": "."}, [[1, 5], [-2, 25]]),
        ("a,b\n1,5\n-2,25\n", {}, [[1, 5], [-2, 25]]),
        ("0\n0.5\n", {"header": True}, [[0.5]]),
        ("0\n0.5\n", {"header": False}, [[0], [0.5]]),
        ("0;0\n" * 300 + "0,5;-1\n", {}, [[0, 0]] * 300 + [[0.5, -1]]),
    ],
)
def test_narrow_and_sparse_files(read, text, options, expected):
    assert read(text, **options).values.tolist() == expected


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("a,b\n1.5,2\n\nnan,3\n", r"line 4, column 1 \('a'\) is nan"),
        ("1.5,2\n3,-inf\n", "line 2, column 2 is -inf"),
        ('g\n0.5\n""\n1.5\n', r"line 3, column 1 \('g'\): the value is missing"),
        ("a,b\n1.5,2\n\n3,\n4,5\n", r"line 4, column 2 \('b'\): the value is missing"),
        ('g\n""\n0.5\n1.5\n', r"line 2, column 1 \('g'\): the value is missing"),
        ("a;b\n;2\n3;1\n4;5\n", r"line 2, column 1 \('a'\): the value is missing"),
        ('a,note\n1.5,"two\nlines"\n,x\n-1,y\n', r"line 4, column 1 \('a'\): the value is m"),
        ("Wall time,Step,Value\n1.7e9,0,\n1.8e9,1,\n", r"column 3 \('Value'\) is empty"),
        ("Wall time,Step,Value\n1.7e9,0\n1.8e9,1\n", r"column 3 \('Value'\) is empty"),
        ("Step,Value\n0\n1\n2\n", r"column 2 \('Value'\) is empty"),
        ("Step,a,my b,my c\n0,0.5,,\n1,-1,,\n", r"column 3 \('my b'\) is empty"),
        ("my a,my b,my c\n0.5,1,\n1,-1,\n", r"column 3 \('my c'\) is empty"),
        ("Step,a,b\n0,0.5,NaN\n1,-1,NaN\n", r"line 2, column 3 \('b'\) is nan"),
        ("1700000000.5,0,\n1700000001.5,1,\n1700000003,2,\n", "column 1 looks like an index"),
        ("Zeit,g\n1700000003.5,1\n1700000001.5,-1\n1700000000.5,2\n", "'Zeit'. looks like"),
        ("g,loss\n0.5,-1.5\n-1,2\n", "'loss'. may be a logged metric"),
        ("g,note\n0.5,\n-1,\n-0.5,Total\n", "line 4 is not a round"),
        ("step,g\n0,tensor(0.5)\n1,tensor(-1.)\n", "'tensor.0.5.' is not a number"),
        ("step,g\n0,.5\n1,-1\n2,3\n1,2\n2,1\n", "'step'. turns back.*--oldest-first"),
        ("step,tag,g\n0,a,.5\n0,b,-1\n1,a,3\n1,b,2\n", "'tag'., so the rows mix several series"),
        ("step,seed,g\n0,1,.5\n1,1,-1\n0,2,3\n1,2,2\n", "'seed'., so the rows mix"),
        ("epoch,g\n1,.5\n1,-1\n0,3\n0,2\n", "nothing orders the rows that share a value"),
        ("step,date,g\n1,2024-01-02,.5\n2,2024-01-01,-1\n", "'step'. rises, but .*'date'. falls"),
        ("date,g\n01/02/2024,.5\n02/01/2024,-1\n", "the day or the month first"),
        ("date,g\n6 Okt 2024,.5\n5 Okt 2024,-1\n", "dates that cannot be read"),
        ("1.5,2\n3\n4,5\n", "line 2, column 2: the value is missing"),
        ("1.5\n3,1.5\n4,5.5\n", "line 1, column 2: the value is missing"),
        ("1.5,2\n3,4,5\n6,7\n", "line 2 is ragged: it has 3 columns, not 2"),
        ("a,b\n1.5,x\n2,3\n", r"line 2, column 2 \('b'\): 'x' is not a number"),
        ("1.2.3x\n0.5\n1.5\n", "line 1, column 1: '1.2.3x'"),
        ("g\nabout 0.5\n1.5\n", "line 2: 'about 0.5' may be a heading"),
        ("NA,NA\n0.5,1\n2,1.5\n", "line 1, column 1: 'NA'"),
        ("1,5;2\n1.500;3\n", "'1.500' is not a number with a decimal comma"),
        ("step,a\n1,0.5\n2,-1\nTotal,-0.5\n", "line 4 is not a round"),
        (FRAME.to_csv(header=False), "column 1 looks like an index.*--ignore 1"),
        (FRAME.assign(k=[20240101, 20240102, 20240105, 20240106]).to_csv(index=False), "'k'"),
        ("".join(f"{t / 7},{(-1) ** t}\n" for t in range(30)), "column 1 looks like an index"),
        ("1,5\n-2,25\n", "line 1: '1,5' may be two columns.*--decimal"),
        ("1,500\t-2\n3\t4,250\n", "decimals or thousands"),
        ("0\n0.5\n", "--header or --no-header"),
        ("".join(f"{(-1) ** t},{t / 7}\n" for t in range(30)), "column 2 looks like an index"),
        ('0.5\n"1\n2\n3\n', "line 2 leaves a quote open"),
        ("step\n1\n2\n", "no gradients"),
        ("a,b\n", "no rows of numbers"),
        ("", "no rows of numbers"),
        (CLEAN.encode("utf-16"), "not UTF-8"),
    ],
)
def test_bad_text_is_named_by_place(read, content, message):
    with pytest.raises(ValueError, match=rf"g\.csv: .*{message}"):
        read(content)


def npy(array):
    stream = io.BytesIO()
    np.save(stream, array)
    return stream.getvalue()


def npz(**arrays):
    stream = io.BytesIO()
    np.savez_compressed(stream, **arrays)
    return stream.getvalue()


def test_arrays(read):
    counted = np.c_[np.arange(4), VALUES]
    for content, name, options in [
        (npy(np.asfortranarray(VALUES[:, :, None])), "G.NPY", {}),
        (npy(counted), "g.npy", {"ignore": ["1"]}),
        (npz(any_name=VALUES), "g.npz", {}),
        (npz(steps=np.arange(4), grads=VALUES), "g.npz", {}),
        (npz(a=VALUES[:, 0], lr=0.1, b=VALUES[:, 1]), "g.npz", {"use": ["a", "b"]}),
    ]:
        assert read(content, name, **options).values.tolist() == VALUES.tolist()


def header_only(shape):
    stream = io.BytesIO()
    header = {"descr": "<f8", "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(stream, header)
    return stream.getvalue()


def zipped(content):
    stream = io.BytesIO()
    with zipfile.ZipFile(stream, "w") as archive:
        archive.writestr("g.npy", content)
    return stream.getvalue()


@pytest.mark.parametrize(
    ("content", "name", "message"),
    [
        (npy(np.array([[1], [2, 3]], object)), "g.npy", "pickled objects"),
        (npz(g=np.array([{}], object)), "g.npz", "'g' holds pickled objects"),
        (b"\x80\x04K\x01.", "g.npy", "pickles are never loaded"),
        (npy([[0, 1], [np.nan, 2]]), "g.npy", r"array\[1, 0\] is nan"),
        (npy(VALUES)[:-8], "g.npy", "not fully written|EOF"),
        (npy(VALUES[0]) + npy(VALUES[1]), "g.npy", "several arrays are saved to one open file"),
        (npy(1.7e9 + np.arange(4.0) / 3), "g.npy", "column 1 looks like an index or a time"),
        (npy(VALUES * 1j), "g.npy", "real numbers"),
        (npy(3.0), "g.npy", "no rounds"),
        (npy(np.c_[np.arange(4), VALUES]), "g.npy", "column 1 looks like an index"),
        (npz(g=np.c_[np.arange(4), VALUES]), "g.npz", "'g' looks like an index"),
        (npy(np.c_[VALUES, np.arange(4)]), "g.npy", "column 3 looks like an index"),
        (header_only((10**6, 10**6)), "g.npy", "past the limit of 100,000,000 values"),
        (zipped(header_only((2 * 10**7,))), "g.npz", "past the limit"),
        (npz(a=VALUES, b=VALUES), "g.npz", "It holds 'a', 'b'.*--use"),
        (npz(g=VALUES)[:-30], "g.npz", "not a readable .npz"),
        (b"", "g.pt", "expected a .npy"),
    ],
    ids=lambda value: "" if isinstance(value, bytes) else value,
)
def test_bad_arrays_are_refused(read, content, name, message):
    with pytest.raises(ValueError, match=message):
        read(content, name)


def test_options_are_checked(read):
    with pytest.raises(ValueError, match="'b' has 3 rounds, but 'a' has 4"):
        read(npz(a=VALUES, b=VALUES[:3]), "g.npz", use=["1-2"])
    with pytest.raises(ValueError, match="column 2 looks like an index"):
        read(npy(np.c_[VALUES[:, 0], np.arange(4), VALUES]), "g.npy", ignore=["1"])
    with pytest.raises(ValueError, match="line 4 is not a round"):
        read("step,a\n1,0.5\n2,-1\nTotal,-0.5\n", use=["a"])
    with pytest.raises(ValueError, match=r"no column 'c'.*'a', 'b'"):
        read(CLEAN, use=["c"])


def test_large_text_is_refused_unread(tmp_path):
    with (tmp_path / "g.csv").open("wb") as file:
        file.truncate(limits.MAX_TEXT_BYTES + 1)
    with pytest.raises(ValueError, match="past the limit"):
        read_gradients(tmp_path / "g.csv")
