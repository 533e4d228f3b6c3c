"""What pyproject.toml cannot say: top-level folders installed under the namespace `kiln`."""

from setuptools import find_namespace_packages, setup

FOLDERS = ("cli", "flows", "tasks", "serving", "core", "kernels")

packages = find_namespace_packages(
    include=[pattern for folder in FOLDERS for pattern in (folder, f"{folder}.*")],
    exclude=["*.__pycache__", "kernels.csrc*"],
)

setup(
    package_dir={f"kiln.{folder}": folder for folder in FOLDERS},
    packages=[f"kiln.{package}" for package in packages],
    package_data={"": ["*.jsonl", "*.yaml", "*.pyi"]},
)
