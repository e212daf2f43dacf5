"""Packs the top-level csrc/ into the wheel as sageattn256/csrc, where NVRTC reads it at run time.

Nothing is compiled here. The rest of the metadata is in pyproject.toml.
"""

from setuptools import find_namespace_packages, setup

setup(
    # In pyproject.toml, setuptools 70 refuses one spelling of this and 77 deprecates the other.
    license="Apache-2.0",
    packages=[
        *find_namespace_packages(
            include=["sageattn256", "sageattn256.*"], exclude=["*.__pycache__"]
        ),
        "sageattn256.csrc",
    ],
    package_dir={"sageattn256.csrc": "csrc"},
    package_data={
        "sageattn256": ["py.typed"],
        "sageattn256.csrc": ["**/*.cu", "**/*.cuh", "**/*.h"],
    },
    include_package_data=False,
)
