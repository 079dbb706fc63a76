"""The suite's own pytest plugins: tiers.py and skips.py in tests/support."""

import re
from pathlib import Path

import pytest
import tiers

ROOT = Path(__file__).parents[1]
NEEDS_HELM = """
import pytest

@pytest.fixture
def costly():
    print("the fixture ran")

@pytest.mark.requires("helm")
def test_chart(costly): pass

def test_other(): pass
"""


@pytest.fixture
def run(pytester, monkeypatch):
    """Runs pytest on these files, with a PATH that has only the run's own folder."""
    monkeypatch.setenv("PATH", str(pytester.path))
    monkeypatch.setenv("PYTHONPATH", str(ROOT / "tests" / "support"))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    for name in ("SPLITSERVE_TEST_GPU", "PYTEST_XDIST_WORKER", "PYTEST_XDIST_WORKER_COUNT"):
        monkeypatch.delenv(name, raising=False)

    def run(files, *arguments):
        files = files if isinstance(files, dict) else {"test_a": files}
        pytester.makepyfile(**{f"tests/{name}": text for name, text in files.items()})
        return pytester.runpytest_subprocess("-ptiers", "-pskips", "--strict-markers", *arguments)

    return run


def test_a_missing_program_fails_before_any_fixture_and_names_the_install_command(run):
    result = run(NEEDS_HELM)
    result.assert_outcomes(passed=1, errors=1)
    result.stdout.fnmatch_lines(["*requires helm: * kubernetes-helm.*pass --without helm."])
    result.stdout.no_fnmatch_line("*the fixture ran*")


def test_a_test_runs_if_its_program_is_installed(run, pytester):
    (pytester.path / "helm").touch(0o755)
    run(NEEDS_HELM).assert_outcomes(passed=2)


@pytest.mark.parametrize("flags", [(), ("-pxdist.plugin", "-n1")], ids=["serial", "parallel"])
def test_without_leaves_tests_out_and_the_summary_lists_them(run, flags):
    result = run(NEEDS_HELM, "--without", "helm", *flags)
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["*= left out =*", "--without helm: 1 in tests/test_a.py"])
    assert result.ret == pytest.ExitCode.OK


def test_a_misspelt_name_is_an_error(run):
    assert run(NEEDS_HELM, "--without", "hlem").ret == pytest.ExitCode.USAGE_ERROR
    run(NEEDS_HELM.replace('"helm"', '"hlem"')).assert_outcomes(passed=1, errors=1)


def test_any_other_skip_fails(run):
    tests = """
        import pytest

        @pytest.fixture
        def absent(): pytest.skip("in a fixture")

        def test_body(): pytest.skip("in the body")
        def test_fixture(absent): pass

        @pytest.mark.skipif(True, reason="by a marker")
        def test_marker(): pass

        @pytest.mark.platform("interpreter")
        def test_on_its_platform(): pytest.skip("all the same")

        @pytest.mark.parametrize("case", [])
        def test_no_cases(case): pass
    """
    files = {"test_a": tests, "test_b": "import pytest; pytest.importorskip('absent')"}
    result = run(files, "--continue-on-collection-errors")
    result.assert_outcomes(failed=2, errors=4)
    result.stdout.fnmatch_lines(["Skipped: in the body", "Only the `requires` and `platform`*"])


def test_another_platforms_tests_are_left_out_and_listed(run, monkeypatch):
    tests = """
        import pytest

        @pytest.mark.gpu
        def test_graphs(): pass

        @pytest.mark.platform("interpreter")
        def test_interpreter(): pass
    """
    result = run(tests)
    result.assert_outcomes(passed=1, skipped=1)
    result.stdout.fnmatch_lines(["the platform is not cuda: 1 in tests/test_a.py"])
    monkeypatch.setenv("SPLITSERVE_TEST_GPU", "1")
    run(tests).stdout.fnmatch_lines(["the platform is not interpreter: 1 in tests/test_a.py"])


@pytest.mark.parametrize(
    ("tier", "names"),
    [("unit", ["other"]), ("e2e", ["anywhere"]), ("system", ["chart"]), ("release", ["marked"])],
)
def test_a_tier_comes_from_a_marker_a_requirement_or_the_path(run, tier, names):
    marked = '@pytest.mark.release\n@pytest.mark.requires("helm")\ndef test_marked(): pass'
    files = {"core/deep/test_a": NEEDS_HELM + marked, "new/test_b": "def test_anywhere(): pass"}
    result = run(files, "--collect-only", "-q", "-m", tier)
    assert re.findall(r"::test_(\w+)", result.stdout.str()) == names


def test_the_default_fleets_files_are_one_group_that_goes_first_and_unit_tests_go_last(run):
    plain, on_fleet = "def test_plain(): pass\n", "def test_fleet(real_fleet): pass\n"
    files = {"core/test_a": plain, "test_b": plain, "test_c": plain + on_fleet, "test_d": on_fleet}
    files["conftest"] = "import pytest\n@pytest.fixture\ndef real_fleet(): pass"

    def passed(num_processes):
        """The process and the file of each test."""
        flags = "-pxdist.plugin", f"-n{num_processes}", "--dist=loadgroup", "--no-loadscope-reorder"
        output = run(files, *flags, "-v").stdout.str()
        return re.findall(r"\[(gw\d)\].* PASSED \S*test_(\w)\.py", output)

    assert [file for _, file in passed(1)] == ["c", "c", "d", "b", "a"]
    assert len({process for process, file in passed(2) if file in "cd"}) == 1


def test_every_path_that_has_a_tier_exists():
    assert [path for path in tiers._TIER_OF if not (ROOT / path).exists()] == []
