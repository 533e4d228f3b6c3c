"""The kernels' own tests once more, on a build with the address and undefined-behaviour sanitizers."""

import os
import shutil
import subprocess
import sys
import sysconfig
from pathlib import Path

import pytest

from kiln.kernels import registry

ROOT = Path(__file__).parents[2]
SUITES = ["attention", "bad_arguments", "experts", "latent", "linear", "mxfp4", "replay", "rounding", "rowwise"]
FLAGS = "-std=c++17 -O1 -g1 -shared -fPIC -pthread -fsanitize=address,undefined -fno-sanitize-recover=all"

# Puts the instrumented module in place of the installed one, then runs the tests on that variant alone.
DRIVER = """
import importlib.util, sys, pytest
from kiln.kernels import registry
variant, library, *arguments = sys.argv[1:]
spec = importlib.util.spec_from_file_location(f"kiln.kernels._{variant}", library)
sys.modules[spec.name] = importlib.util.module_from_spec(spec)
registry.supported_variants = lambda: (variant,)
assert registry.native().__file__ == library
sys.exit(pytest.main(arguments))
"""


def runtime_library(name):
    path = Path(subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip())
    if not path.is_absolute():
        pytest.skip(f"g++ has no {name}")
    return str(path)


@pytest.mark.slow
@pytest.mark.extended
@pytest.mark.skipif(not shutil.which("g++"), reason="needs g++")
def test_no_kernel_touches_memory_that_is_not_its_own(tmp_path):
    preloaded = [runtime_library("libasan.so"), runtime_library("libstdc++.so")]  # or ASan cannot intercept `throw`
    variant, library = registry.supported_variants()[0], tmp_path / "sanitized.so"
    flags = [
        *FLAGS.split(),
        f"-I{sysconfig.get_path('include')}",
        *([] if variant == "portable" else ["-march=native"]),
    ]
    subprocess.run(["g++", *flags, ROOT / f"kernels/csrc/{variant}.cpp", "-o", library], check=True)

    suites = [f"tests/kernels/test_{suite}.py" for suite in SUITES]
    result = subprocess.run(
        [sys.executable, "-P", "-c", DRIVER, variant, library, "-qx", "--capture=sys", "-pno:cacheprovider", *suites],
        cwd=ROOT,
        env=os.environ
        | {"LD_PRELOAD": " ".join(preloaded), "ASAN_OPTIONS": "detect_leaks=0", registry.VARIANT_VARIABLE: variant}
        | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
        capture_output=True,
        text=True,
    )
    assert result.returncode == 0, result.stdout[-3000:] + result.stderr[:6000]
