"""The column names and labels that a model file spells out."""

from __future__ import annotations

import ast


def spelled_words(tree: ast.Module) -> tuple[str, ...]:
    """The file's strings, and the attributes that `prepare` takes from its table.

    The names of the model's sites and of `prepare`'s results are left out, since they are not
    expected in a table.
    """
    functions = {node.name: node for node in tree.body if isinstance(node, ast.FunctionDef)}
    given = set(ast.walk(functions["model"])) if "model" in functions else set()
    words = []
    if prepare := functions.get("prepare"):
        table = [argument.arg for argument in prepare.args.args[:1]]
        for node in ast.walk(prepare):
            match node:
                case ast.Return(value=ast.Dict(keys=keys)):
                    given.update(key for key in keys if key is not None)
                case ast.Attribute(value=ast.Name(id=name), attr=column) if name in table:
                    words.append(column)
    for node in ast.walk(tree):
        if isinstance(node, ast.Constant) and isinstance(node.value, str) and node not in given:
            words.append(node.value)
    return tuple(word for word in dict.fromkeys(words) if word.strip() and "\n" not in word)
