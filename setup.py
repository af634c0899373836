"""Builds the CPU kernel. Everything else is in pyproject.toml."""

from pathlib import Path

from setuptools import Extension, setup

KERNEL = Path("decodecli/models/kernel")

setup(
    ext_modules=[
        Extension(
            "decodecli.models.kernel._native",
            sources=sorted(map(str, KERNEL.glob("*.c"))),
            depends=sorted(map(str, KERNEL.glob("*.h"))),
            # No contraction: which products get fused would otherwise vary with a tile's shape, and so with the batch.
            extra_compile_args=["-O3", "-ffp-contract=off", "-fno-math-errno", "-fvisibility=hidden", "-pthread"],
            extra_link_args=["-pthread"],
            libraries=["m"],
            py_limited_api=True,
            optional=True,  # without a compiler, the torch back end serves
        )
    ],
    options={"bdist_wheel": {"py_limited_api": "cp311"}},
)
