"""What users do around compiling: analyze, benchmark, profile, prune and report."""

import os

os.environ.setdefault("ORT_DISABLE_TELEMETRY", "1")  # before the tools import onnxruntime, which would upload events
