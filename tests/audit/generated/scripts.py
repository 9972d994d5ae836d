"""Puts a recipe's script together from `parts.py`."""

import ast
import sys
from functools import cache
from pathlib import Path


@cache
def _parts():
    source = Path(__file__).with_name("parts.py").read_text()
    lines, body = source.splitlines(True), ast.parse(source).body
    functions = [node for node in body if isinstance(node, ast.FunctionDef)]
    head = "".join(lines[body[1].lineno - 1 : functions[0].lineno - 1])
    return head, {
        node.name: (
            "".join(lines[node.lineno - 1 : node.end_lineno]),
            [each.id for each in ast.walk(node) if isinstance(each, ast.Name)],
        )
        for node in functions
    }


def script_of(recipe):
    head, functions = _parts()
    chosen = {name: name for name in functions if "__" not in name}
    for full_name in functions.keys() - chosen.keys():
        name, feature, *values = full_name.split("__")
        if getattr(recipe, feature) in values:
            chosen[name] = full_name
    needed = ["main"]
    for name in needed:
        needed += [
            each for each in dict.fromkeys(functions[chosen[name]][1]) if each in chosen.keys() - needed
        ]
    texts = [functions[chosen[name]][0].replace(chosen[name], name, 1) for name in needed]
    return f"# {recipe}\n{head}" + "\n\n".join([*texts, "main()\n"])


def command_for(recipe, folder):
    """Writes the script there. The command still needs its output folder."""
    (folder / "job.py").write_text(script_of(recipe))
    return [sys.executable, "-I", "-S", str(folder / "job.py")]
