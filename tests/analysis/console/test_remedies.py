"""The console says what to do about every reason for which a record can be rejected."""

import ast
from pathlib import Path

import stream_rita
from stream_rita.analysis.console.rejections import REMEDIES

PACKAGE = Path(stream_rita.__file__).parent


def reasons_in_the_source():
    """Each text that is given as the `reason` of a `Problem`, directly or through a function."""
    # The console has a `Problem` of its own, which is not about a record.
    paths = [path for path in PACKAGE.rglob("*.py") if path.parent.name != "console"]
    nodes = [node for path in paths for node in ast.walk(ast.parse(path.read_text()))]
    places, given = {"Problem": 0}, []
    for function in (node for node in nodes if isinstance(node, ast.FunctionDef)):
        names = [argument.arg for argument in function.args.args]
        if "reason" in names and function.returns and ast.unparse(function.returns) == "Problem":
            places[function.name] = names.index("reason")
            defaults = zip(reversed(names), reversed(function.args.defaults), strict=False)
            given += [default for name, default in defaults if name == "reason"]
    for call in (node for node in nodes if isinstance(node, ast.Call)):
        if (place := places.get(ast.unparse(call.func).rpartition(".")[2])) is not None:
            given += call.args[place : place + 1]
            given += [keyword.value for keyword in call.keywords if keyword.arg == "reason"]
    # A reason that is only handed on is skipped. One that is computed raises, so it cannot go unseen.
    return {ast.literal_eval(node) for node in given if not ast.unparse(node).endswith("reason")}


def test_every_reason_has_a_remedy_and_every_remedy_a_reason():
    assert reasons_in_the_source() == REMEDIES.keys()
