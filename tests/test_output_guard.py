"""No output replaces a file that its command reads, under any name."""

import os
from pathlib import Path

import pandas as pd
import pytest

import mcstudy
from mcstudy.errors import InputError

STUDY = {"design": "one_sample", "methods": ["t"]}
DESIGN = """
from pathlib import Path
import pandas as pd

import mcstudy

@mcstudy.design(truth={"mean": 2.0})
def resample(rng, n=5):
    return {"y": rng.choice(pd.read_csv(Path(__file__).with_name("source.csv")).y, n)}
"""


@pytest.fixture(autouse=True)
def enter_empty_directory(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def create_alias(path, kind):
    if kind == "same name":
        return path
    alias = path.with_stem("alias")
    {"hard link": os.link, "symbolic link": os.symlink}[kind](path, alias)
    return alias


@pytest.mark.parametrize("kind", ["same name", "hard link", "symbolic link"])
@pytest.mark.parametrize("suffix", [".csv", ".xlsx", ".parquet"])
def test_data_and_pilot_files_are_not_overwritten(command, suffix, kind):
    data = Path(f"data{suffix}")
    mcstudy.sample(STUDY, out=data)
    original = data.read_bytes()
    output = create_alias(data, kind)
    with pytest.raises(InputError, match="would overwrite"):
        mcstudy.analyse(STUDY, data, out=output)
    with pytest.raises(InputError, match="would overwrite"):
        mcstudy.sample(STUDY | {"parameters": {"distribution": f"{data}:y"}}, out=output)
    for arguments in (["analyse", "one_sample", data], ["sample", "one_sample", f"distribution={data}:y"]):
        status, _, stderr = command(*arguments, "--out", output)
        assert (status, "would overwrite" in stderr) == (2, True)
    assert data.read_bytes() == original


def test_file_of_true_values_does_not_overwrite_an_input():
    Path("x.truth.csv").write_text("y\n1\n2\n4\n")
    with pytest.raises(InputError, match="would overwrite"):
        mcstudy.sample(STUDY | {"parameters": {"distribution": "x.truth.csv:y"}}, out="x.csv")
    assert os.listdir() == ["x.truth.csv"]


def test_study_file_and_files_that_user_code_reads_are_not_overwritten():
    Path("source.csv").write_text("y\n1\n2\n4\n")
    Path("code.py").write_text(DESIGN)
    Path("study.toml").write_text('design = "code.py:resample"\nmethods = ["t"]\nestimands = ["mean"]')
    os.link("study.toml", "study.csv")
    os.link("code.py", "code.csv")
    for output in ("source.csv", "study.csv", "code.csv"):
        with pytest.raises(InputError, match="would overwrite"):
            mcstudy.sample("study.toml", out=output)


def test_summarise_does_not_replace_the_table_that_it_reads():
    mcstudy.run(STUDY | {"keep": "estimates", "replicates": 20}, out="results")
    with pytest.raises(InputError, match="would overwrite"):
        mcstudy.summarise("results/estimates/estimates.parquet", "estimate", "se", "truth", out="results")


def test_earlier_output_is_replaced_although_an_earlier_command_read_it():
    mcstudy.sample(STUDY, out="data.csv")
    mcstudy.analyse(STUDY, "data.csv", out="analysis.csv")
    expected = mcstudy.sample(STUDY, replicate=2, out="data.csv")
    assert pd.read_csv("data.csv").y.tolist() == pytest.approx(expected.y.tolist())


def test_csv_with_non_ascii_text_has_a_byte_order_mark():
    sample = mcstudy.sample(STUDY, out="data.csv")
    mcstudy.analyse(STUDY | {"methods": [{"name": "t", "label": "Größe"}]}, sample, out="analysis.csv")
    assert Path("analysis.csv").read_bytes().startswith(b"\xef\xbb\xbf")
    assert Path("data.csv").read_bytes().isascii()
