import platform
import subprocess
import sys

import pytest

PAGE_FAULT_SCRIPT = """
import resource, sys
from erasing_app.runtime.allocator import configure_allocator

if sys.argv[1] == "configured":
    configure_allocator()
bytearray(2**26)
before = resource.getrusage(resource.RUSAGE_SELF).ru_minflt
bytearray(2**26)
print(resource.getrusage(resource.RUSAGE_SELF).ru_minflt - before)
"""


@pytest.mark.skipif(platform.libc_ver()[0] != "glibc", reason="only glibc's allocator is configured")
def test_configure_allocator_reuses_freed_memory_without_page_faults():
    configured_fault_count, default_fault_count = (
        int(subprocess.check_output([sys.executable, "-c", PAGE_FAULT_SCRIPT, mode]))
        for mode in ("configured", "default")
    )
    assert configured_fault_count < default_fault_count / 4
