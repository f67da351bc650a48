"""The far end of `MockCard.call`: python -m on_mock_card.call REQUEST ANSWER"""

import importlib.util
import pickle
import sys
from pathlib import Path


def main(request, answer):
    with request.open("rb") as file:
        sys.path[:], source, name = pickle.load(file)
        # pytest imports a test's module under a name that no other process could.
        spec = importlib.util.spec_from_file_location("called_on_card", source)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        arguments = pickle.load(file)
    answer.write_bytes(pickle.dumps(getattr(module, name)(*arguments)))


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
