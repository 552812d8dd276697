"""The timing mode of the case table selects, saves and compares. No test depends on how long anything takes."""

import json

import pytest

from benchmarks import cases

QUICK = ["--backend", "numpy", "--seconds", "1e-6"]


def test_selected_cases_are_saved_and_compared_at_equal_batch_sizes(tmp_path, capsys):
    earlier, later = tmp_path / "earlier.json", tmp_path / "later.json"
    timings = {"powers": {"batch": 3, "predict": 2.0, "gradients": 4.0}, "int8-dense": {"batch": 5, "predict": 1.0}}
    earlier.write_text(json.dumps({"backend": "other", "cases": timings}))
    cases.main(["power*", "int8-dense", "--batch", "3", "--json", str(later), "--compare", str(earlier), *QUICK])
    _, saved = cases.read_earlier_run(later)
    assert {name: set(timing) for name, timing in saved.items()} == {name: set(timings[name]) for name in timings}
    rows = {line.split()[0]: line.split()[1:] for line in capsys.readouterr().out.splitlines()}
    assert rows["powers"][-2:] == [f"{saved['powers']['predict'] / 2:.2f}", f"{saved['powers']['gradients'] / 4:.2f}"]
    assert (rows["int8-dense"][0], rows["int8-dense"][-3:]) == ("3", ["-", "-", "-"])


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["powres"], "no case matches 'powres'"),
        (["--batch", "0"], "positive"),
        (["--compare", __file__], "--json wrote"),
    ],
)
def test_bad_arguments_are_refused(arguments, message, capsys):
    with pytest.raises(SystemExit):
        cases.main([*arguments, *QUICK])
    assert message in capsys.readouterr().err
