"""Merged shards give the results of a single run."""

from support import assert_same

import mcstudy

STUDY = 'design = "two_groups"\nmethods = ["welch", "student"]\nreplicates = 10_007\n[grid]\nn = [5, 12]'


def test_shards_of_unequal_size_merge_in_any_order_and_with_duplicates(command, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    expected = mcstudy.run("study.toml")
    for directory, shard in (("a", "1/2"), ("b", "4/6"), ("c", "3/3"), ("c", "1/4")):
        assert command("run", "study.toml", "--shard", shard, "--out", directory)[0] == 0
    assert not (tmp_path / "a" / "summary.parquet").exists()
    status, _, stderr = command("merge", "c", "a", "--out", "all")
    assert status == 3
    assert "n = 12: replicates 5,004 to 6,671 are missing" in stderr
    assert set(mcstudy.load("all").summary[["replicates", "complete"]].itertuples(index=False)) == {(8339, False)}
    assert "Incomplete" in command("status", "all")[1]
    for directories in ("bca", "abcb"):
        assert command("merge", *directories, "--out", "all")[0] == 0
        assert_same(mcstudy.load("all"), expected)


def test_merge_rejects_shards_of_different_studies(command, tmp_path):
    (tmp_path / "study.toml").write_text(STUDY)
    command("run", "study.toml", "--shard", "1/2", "--out", "a")
    command("run", "study.toml", "seed=2", "--shard", "1/2", "--out", "other")
    status, _, stderr = command("merge", "a", "other", "--out", "mixed")
    assert status == 2
    assert stderr == "other contains a different study from the other directories: they differ in seed.\n"
