import json
import sys

import pytest

from antiexplore.utils.provenance import find_user_modules, get_provenance, hash_source


@pytest.fixture
def scan_imports(tmp_path, monkeypatch):
    """Return a function that writes files, and lists the user modules that main.py imports."""
    for root in ("first", "second"):
        (tmp_path / root).mkdir()
        monkeypatch.syspath_prepend(tmp_path / root)

    def write_and_scan(main_source, *paths):
        for path in paths:
            (tmp_path / path).parent.mkdir(parents=True, exist_ok=True)
            (tmp_path / path).write_text("raise AssertionError('the scan imported this module')")
        (tmp_path / "main.py").write_text(main_source)
        return find_user_modules([("main", tmp_path / "main.py")]).keys() - {"main"}

    return write_and_scan


@pytest.mark.parametrize("source", ["import scanned.a.b.tool", "from scanned.a.b import tool"])
def test_scan_follows_nested_namespace_packages_without_importing_them(scan_imports, source):
    assert scan_imports(source, "first/scanned/a/b/tool.py") == {"scanned.a.b.tool"}
    assert "scanned" not in sys.modules


def test_scan_merges_the_portions_of_a_namespace_package(scan_imports):
    modules = scan_imports("from scanned.a import x, y", "first/scanned/a/x.py", "second/scanned/a/y.py")
    assert modules == {"scanned.a.x", "scanned.a.y"}


def test_scan_includes_a_regular_package_above_a_namespace_package(scan_imports):
    modules = scan_imports("import scanned.a.tool", "first/scanned/__init__.py", "first/scanned/a/tool.py")
    assert modules == {"scanned", "scanned.a.tool"}


def test_scan_skips_installed_and_missing_modules(scan_imports):
    source = "import json, numpy.linalg, antiexplore.nets, no_such_module.part\nfrom . import sibling"
    assert scan_imports(source) == set()


@pytest.mark.parametrize(
    ("origin", "expected"), [("archive_info", set()), ("dir_info", {"scanned", "scanned.tool"})]
)
def test_scan_skips_a_package_in_a_target_directory_unless_it_was_built_locally(
    scan_imports, tmp_path, origin, expected
):
    (distribution := tmp_path / "first" / "scanned-1.0.dist-info").mkdir()
    (distribution / "RECORD").write_text("scanned/__init__.py,,\nscanned/tool.py,,\n")
    (distribution / "direct_url.json").write_text(json.dumps({origin: {}}))
    assert (
        scan_imports("import scanned.tool", "first/scanned/__init__.py", "first/scanned/tool.py") == expected
    )


def test_source_hash_ignores_only_comments_docstrings_and_formatting():
    original = hash_source(b"def f(x): return x + 1")
    assert original == hash_source(b'"""Module."""\ndef f(x):\n    """Doc."""\n    return (x + 1)  # comment')
    assert original != hash_source(b"def f(x): return x + 1.0")


def test_provenance_names_the_package_versions():
    assert get_provenance()["versions"].keys() >= {"python", "torch", "numpy", "gymnasium"}
