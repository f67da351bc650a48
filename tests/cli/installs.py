"""A ComfyUI install of a test's own, as the commands that start ComfyUI need one."""

import json

from harness import MODELS_FOLDER
from harness.launch import _folder_flags, install_packs
from support.commands import kiln_command
from workflows.examples import write_seeded_files


class Install:
    """Its code is that of the shared ComfyUI. Its custom nodes, user folder and cache lie in `folder`."""

    def __init__(self, folder, env=None):
        install_packs(folder, kiln=True, extra_packs=[])
        self.folder, self.cache = folder, folder / "cache"
        self.env = {"KILN_CACHE_DIR": self.cache, **(env or {})}

    def kiln(self, *arguments, env=None):
        return kiln_command(*arguments, env={**self.env, **(env or {})})

    def render(self, command, graph, *arguments, env=None):
        """Run `kiln warm` or `kiln build`. Gives the exit code, the JSON answer and the progress."""
        path = self.folder / "workflow.json"
        path.write_text(json.dumps(write_seeded_files(graph)))
        flags = ["--cpu", *_folder_flags(self.folder, MODELS_FOLDER)]
        done = self.kiln(command, path, "--json", *arguments, "--", *flags, env=env)
        assert "Traceback" not in done.stderr, done.stderr
        return done.returncode, json.loads(done.stdout), done.stderr

    def entries(self):
        return json.loads(self.kiln("cache", "list", "--json").stdout)["entries"]
