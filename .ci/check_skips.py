"""Fail if a test was skipped for want of a program or a package, since CI installs them all.

Only hardware excuses a skip, and the reason must then name the CPU or the GPU.
"""

import re
import sys
from xml.etree import ElementTree

unexcused = [
    f"{case.get('classname')}.{case.get('name')}: {reason}"
    for case in ElementTree.parse(sys.argv[1]).iter("testcase")
    for skip in case.iter("skipped")
    if skip.get("type") != "pytest.xfail"
    for reason in [f"{skip.get('message')} {skip.text}"]
    if "nvcc" in reason or not re.search(r"\b(CPU|GPU)\b", reason)
]
if unexcused:
    sys.exit("These tests must not be skipped in CI:\n" + "\n".join(unexcused))
