"""What pyproject.toml cannot say: top-level folders installed under the namespace `kiln`, and the native kernels."""

import platform
from pathlib import Path

from setuptools import Extension, find_namespace_packages, setup

FOLDERS = ("cli", "api", "flows", "tasks", "serving", "core", "kernels")

# One module per instruction set, so that no wide instruction can leak into the code another CPU runs.
VARIANTS: dict[str, list[str]] = {"portable": []}
if platform.machine() == "x86_64":
    VARIANTS["avx2"] = ["-mavx2", "-mfma", "-mf16c"]
    VARIANTS["avx512"] = [*VARIANTS["avx2"], "-mavx512f", "-mavx512bw", "-mavx512dq", "-mavx512vl"]
    VARIANTS["avx512bf16"] = [*VARIANTS["avx512"], "-mavx512bf16", "-mavx512vbmi"]
FLAGS = ["-std=c++17", "-O2", "-g0", "-pthread", "-fvisibility=hidden", "-ffp-contract=fast", "-fno-math-errno"]

extensions = [
    Extension(
        f"kiln.kernels._{variant}",
        sources=[f"kernels/csrc/{variant}.cpp"],
        depends=sorted(str(header) for header in Path("kernels/csrc").glob("*.h")),
        define_macros=[("Py_LIMITED_API", "0x030B0000")],
        py_limited_api=True,
        extra_compile_args=FLAGS + flags,
        extra_link_args=["-pthread"],
    )
    for variant, flags in VARIANTS.items()
]

packages = find_namespace_packages(
    include=[pattern for folder in FOLDERS for pattern in (folder, f"{folder}.*")],
    exclude=["*.__pycache__", "kernels.csrc*"],
)

setup(
    package_dir={f"kiln.{folder}": folder for folder in FOLDERS},
    packages=[f"kiln.{package}" for package in packages],
    package_data={"": ["*.jsonl", "*.yaml", "*.pyi", "*.jinja", "py.typed"]},
    exclude_package_data={"": ["csrc/*"]},
    ext_modules=extensions,
    options={"build_ext": {"parallel": len(extensions)}, "bdist_wheel": {"py_limited_api": "cp311"}},
)
