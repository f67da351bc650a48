"""Words for what is wrong with a JSON file that a person has edited."""

import json


def describe_json_error(error: json.JSONDecodeError) -> str:
    before, rest = error.doc[: error.pos].rstrip(), error.doc[error.pos :]
    if not error.doc.strip():
        return "it is empty."
    hint = ""
    if "escape" in error.msg:
        hint = r' Write a path as "C:\\temp" or "C:/temp".'
    elif rest.startswith(("//", "/*", "#")):
        hint = " JSON allows no comments."
    elif before.endswith(",") and rest.startswith(("}", "]")):
        hint = " JSON allows no comma after the last item."
    elif rest.startswith(("'", "“", "”")):
        hint = ' JSON needs plain double quotes (").'
    elif rest.startswith("```"):
        hint = " Remove the lines of backticks around it."
    return f"line {error.lineno}, column {error.colno}: {error.msg}.{hint}"
