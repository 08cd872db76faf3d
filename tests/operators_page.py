"""`python -m tests.operators_page` writes docs/operators.md from the importer's table and ONNX's definitions."""

import textwrap
from collections import defaultdict
from pathlib import Path

import onnx

from sparsec.errors import SparsecError
from sparsec.frontend.onnx.importer import import_model
from sparsec.frontend.onnx.read import read_model
from sparsec.frontend.onnx.reading.flatten import domain_of
from sparsec.frontend.onnx.registry import converters
from sparsec.options import Options
from tests.node_cases import all_cases

PAGE = Path(__file__).parents[1] / "docs/operators.md"

_INTRODUCTION = """\
# Operators

`python -m tests.operators_page` generates this page. [ONNX files](onnx.md) gives the types, the forms of these
operators that are refused, and the results of ONNX's node tests.
"""


def implemented():
    """The sections that do not depend on the installed onnx."""
    domains = defaultdict(set)
    for domain, name in converters():
        domains[domain or "ai.onnx"].add(name)
    return "".join(_section(f"Domain {domain}", domains[domain]) for domain in sorted(domains))


def page():
    missing = {(domain_of(node.domain), node.op_type) for node in _single_nodes()} - converters().keys()
    expanded = {key for key in missing if any(map(_imports, _models_of(key)))}
    standard = {schema.name for schema in onnx.defs.get_all_schemas() if not schema.domain}
    refused = standard - {name for domain, name in (*converters(), *expanded) if not domain}
    through = f"Through the definitions in onnx {onnx.__version__}"
    return (
        _INTRODUCTION
        + implemented()
        + _section(through, {name for _, name in expanded})
        + _section("Standard operators that are not supported", refused)
    )


def _single_nodes():
    return [case.model.graph.node[0] for case in all_cases().values() if len(case.model.graph.node) == 1]


def _models_of(key):
    for case in all_cases().values():
        if [(domain_of(node.domain), node.op_type) for node in case.model.graph.node] == [key]:
            yield case.model


def _imports(model):
    try:
        import_model(read_model(model), Options())
    except SparsecError:
        return False
    return True


def _section(title, names):
    return f"\n## {title}\n\n{textwrap.fill(', '.join(sorted(names)), 120)}\n"


if __name__ == "__main__":
    PAGE.write_text(page())
