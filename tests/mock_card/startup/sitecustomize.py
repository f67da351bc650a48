"""Python runs this as it starts on the card, where this folder is first on PYTHONPATH."""

from on_mock_card import imports

imports.install_hooks()
imports.run_hidden_sitecustomize()
