import pytest

HEAVY = {"numpy", "h5py", "google", "pygments", "rich", "typer", "ruamel", "typeguard", "torch"}


@pytest.mark.parametrize("package", ["params", "registry", "diagnostics"])
def test_importing_a_light_package_loads_no_dependency(python, package):
    code = (
        f"import sys; before = set(sys.modules); import toolkit.{package}; "
        "print(*(set(sys.modules) - before))"
    )
    loaded = set(python("-c", code).stdout.split())
    assert f"toolkit.{package}" in loaded
    assert not loaded & HEAVY
