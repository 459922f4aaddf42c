"""The package's public names, which are imported on first use."""

import pkgutil
import subprocess
import sys
import zipfile
from importlib.metadata import version
from pathlib import Path

import latentcert


def test_no_module_hides_a_public_name():
    modules = {module.name for module in pkgutil.iter_modules(latentcert.__path__)}
    assert modules & set(latentcert.__all__) == {"wrappers"}


def test_the_package_lists_its_public_names_and_gives_its_version():
    assert dir(latentcert) == latentcert.__all__ and "CellResult" not in latentcert.__all__
    assert latentcert.__version__ == version("latentcert")


def test_importing_the_package_imports_no_heavy_library():
    script = "import sys, latentcert; print(*{'numpy', 'polars', 'pydantic'} & set(sys.modules))"
    assert subprocess.run([sys.executable, "-c", script], capture_output=True, text=True, check=True).stdout == "\n"


def test_the_wheel_holds_the_stub_from_which_the_names_are_read(tmp_path):
    build = [sys.executable, "-m", "hatchling", "build", "-t", "wheel", "-d", tmp_path]
    subprocess.run(build, cwd=Path(__file__).parents[2], check=True, capture_output=True)
    with zipfile.ZipFile(next(tmp_path.glob("*.whl"))) as wheel:
        assert "latentcert/__init__.pyi" in wheel.namelist()
