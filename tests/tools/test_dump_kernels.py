from graphc.backends.opencl.builder import GroupBuilder
from tools import dump_kernels

CHOSEN = ["--programs", "op-add-float32", "op-linear-float32"]


def test_two_dumps_of_the_same_code_are_equal(tmp_path, capsys):
    assert dump_kernels.main([str(tmp_path / "old"), *CHOSEN]) == 0
    assert dump_kernels.main([str(tmp_path / "new"), *CHOSEN, "--compare", str(tmp_path / "old")]) == 0
    assert capsys.readouterr().out == f"0 of {2 * len(dump_kernels.TARGETS)} files differ\n"


def test_a_changed_template_and_a_missing_file_are_named(tmp_path, capsys, monkeypatch):
    dump_kernels.main([str(tmp_path / "old"), *CHOSEN, "--targets", "portable"])
    monkeypatch.setattr(GroupBuilder, "fma", lambda self, a, b, c: a * b + c)
    arguments = [str(tmp_path / "new"), *CHOSEN, "--compare", str(tmp_path / "old")]
    assert dump_kernels.main([*arguments, "--targets", "portable", "neon"]) == 1
    report = capsys.readouterr().out
    assert "portable/op-linear-float32.cl: differs from line" in report
    assert "neon/op-add-float32.ll: not in" in report
    assert "3 of 4 files differ" in report
