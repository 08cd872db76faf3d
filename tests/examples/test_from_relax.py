import pytest

from tests.modules import ROOT, run_python


@pytest.mark.ml
def test_a_model_from_tvms_torch_frontend_is_sparse_and_right():
    script = "import runpy, sys; runpy.run_path(sys.argv[1], run_name='__main__')"
    first, second, difference = run_python(script, ROOT / "examples/from_relax.py").splitlines()
    assert "('bias', 'relu')" in first
    assert "dense" not in (first.split()[1], second.split()[1])
    assert float(difference.split()[-1]) < 1e-5
