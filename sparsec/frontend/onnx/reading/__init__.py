"""The parts of `frontend.read`. None of them needs TVM."""
