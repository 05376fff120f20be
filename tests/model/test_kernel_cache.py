"""oneDNN compiles a kernel for each shape, and must not keep them all."""

import os
import platform
import subprocess
import sys

import pytest

PRODUCTS = """
import torch
from marl_llm.model.cpu import by_onednn
for rows in (7, *range(8, 208), 207, 7):
    by_onednn(torch.ones(rows, 64), torch.ones(64, 64))
"""


@pytest.mark.slow
@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs an x86 processor")
def test_the_kernels_of_old_shapes_are_dropped():
    variables = {name: value for name, value in os.environ.items() if "CACHE_CAPACITY" not in name}
    variables["ONEDNN_VERBOSE"] = "profile_create"
    said = subprocess.check_output([sys.executable, "-c", PRODUCTS], env=variables, text=True)
    compiled = [line for line in said.splitlines() if "cache_miss" in line and "reorder" not in line]
    assert sum("mb7i" in line or ",7x64" in line for line in compiled) == 2
    assert sum("mb207i" in line or ",207x64" in line for line in compiled) == 1
