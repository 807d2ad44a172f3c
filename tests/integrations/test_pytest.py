import pytest

TESTS = """
    import sys, unittest
    import pytest

    @pytest.fixture
    def broken():
        rows = 41 + 1
        return [][rows]

    def test_assert():
        width, password = 6 * 7, "hunter" + "2-48"
        assert width == len([password]), password

    def test_fixture(broken): ...
    def test_unknown_fixture(absent): ...
    def test_plain_fail(): pytest.fail("only this", pytrace=False)
    def test_skip(): pytest.skip()

    @pytest.mark.xfail
    def test_xfail(): 1 / 0

    class Case(unittest.TestCase):
        def test_method(self):
            depth = 3 * 5
            self.assertEqual(depth, 0)

    def test_imports():
        print("loaded:", sorted(name for name in sys.modules if name.startswith("toolkit")))
"""


@pytest.fixture
def run_pytest(write, python):
    write("test_it.py", TESTS)
    write("test_top.py", "size = 11 * 11\n[][size]")
    options = ["-p", "toolkit._integrations._pytest", "-s", "--continue-on-collection-errors"]
    env = {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1", "COLUMNS": "150"}
    return lambda *args: python("-m", "pytest", *options, *args, env=env).stdout


OUTCOMES = "3 failed, 1 passed, 1 skipped, 1 xfailed, 3 errors"


def test_the_flag_gives_reports_and_changes_no_outcome(run_pytest, tmp_path):
    output = run_pytest("--toolkit-report", "--junitxml=out.xml")
    assert OUTCOMES in output
    for value in ("local  width = 42", "local  rows = 42", "local  depth = 15", "size = 121"):
        assert value in output
    assert "password = <hidden>" in output
    assert "FAILED test_it.py::test_assert - " in output
    assert "fixture 'absent' not found" in output
    assert "in test_plain_fail" not in output
    assert "pluggy" not in output.partition("rootdir")[2]
    junit = (tmp_path / "out.xml").read_text()
    assert "local  width = 42" in junit
    assert "hunter2-48" not in output + junit


def test_without_the_flag_nothing_changes_or_is_imported(run_pytest):
    output = run_pytest()
    assert OUTCOMES in output
    assert "local  width" not in output
    modules = ["toolkit", "toolkit._errors", "toolkit._integrations"]
    assert f"loaded: {[*modules, 'toolkit._integrations._pytest']}" in output
