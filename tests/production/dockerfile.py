"""Carries out a Dockerfile with chroot, for machines that have no Docker engine. It knows what ours uses."""

import json
import os
import re
import shlex
import shutil
from dataclasses import dataclass, field, replace
from pathlib import Path
from string import Template

from tests.project.processes import ROOT, run

# pip's and OpenSSL's settings on this host, so that the steps install from where the host does.
_HOST_FILES = ("/etc/resolv.conf", "/etc/hosts", "/etc/pip.conf", os.environ.get("PIP_CERT", ""))
_ENTER = """
set -e; root=$1 mode=$2 user=$3 folder=$4; shift 4
mount --bind "$root" "$root"; mount --rbind /dev "$root/dev"; mount --rbind /proc "$root/proc"
for volume in $VOLUMES; do mount --bind "$root$volume" "$root$volume"; done
mount -o "remount,bind,$mode" "$root"
exec chroot --userspec="$user:$user" "$root" env -i -C "$folder" "$@"
"""


@dataclass
class Image:
    root: Path
    environment: dict[str, str] = field(default_factory=lambda: {"PATH": "/usr/local/bin:/usr/sbin:/usr/bin"})
    arguments: dict[str, str] = field(default_factory=dict)
    settings: dict[str, str] = field(default_factory=lambda: {"USER": "0", "WORKDIR": "/", "VOLUME": ""})

    def command(self, *words, mode="ro", **variables):
        """What runs `words` inside. A volume stays writable under a read-only root."""
        environment = [f"{name}={value}" for name, value in (self.environment | variables).items()]
        place = [self.root, mode, self.settings["USER"], self.settings["WORKDIR"]]
        enter = ["env", f"VOLUMES={self.settings['VOLUME']}", "unshare", "--mount", "sh", "-c", _ENTER, "sh"]
        return [*enter, *place, *environment, *words]

    def words(self, instruction):
        return json.loads(re.search(r"\[.*\]", self.settings[instruction])[0])

    def path(self, name):
        return self.root / os.path.join(self.settings["WORKDIR"], name).lstrip("/")


class Builder:
    def __init__(self, base, scratch):
        text = re.sub(r"(?m)^#.*\n|\\\n", "", (ROOT / "Dockerfile").read_text())
        self._stages = {
            name: (parent, [line.split(None, 1) for line in steps.splitlines() if line.strip()])
            for parent, name, steps in re.findall(r"(?ms)^FROM (\S+) AS (\S+)$(.*?)(?=^FROM |\Z)", text)
        }
        self._built, self._scratch = {"${PYTHON_IMAGE}": Image(base)}, scratch

    def build(self, stage):
        if stage not in self._built:
            parent_name, steps = self._stages[stage]
            parent, root = self.build(parent_name), self._scratch / stage
            run("cp", "-a", parent.root, root)
            for file in filter(os.path.isfile, _HOST_FILES):
                _copy(Path(file).resolve(), root / file.lstrip("/"))
            image = replace(parent, root=root, environment={**parent.environment}, settings={**parent.settings})
            image.arguments = {}
            for instruction, rest in steps:
                self._carry_out(image, instruction, rest)
            self._built[stage] = image
        return self._built[stage]

    def _carry_out(self, image, instruction, rest):
        if instruction in ("ENV", "ARG"):
            pairs = (word.split("=", 1) for word in shlex.split(Template(rest).substitute(image.environment)))
            (image.environment if instruction == "ENV" else image.arguments).update(pairs)
        elif instruction == "RUN":
            run(*image.command("sh", "-c", rest, mode="rw", **image.arguments))
        elif instruction == "COPY":
            *sources, target = rest.split()
            stage = sources.pop(0).removeprefix("--from=") if sources[0].startswith("--from=") else None
            for source in sources:
                assert stage or f"!{source}\n" in (ROOT / ".dockerignore").read_text(), f"{source} is ignored"
                origin = self.build(stage).path(source) if stage else ROOT / source
                _copy(origin, image.path(target + origin.name if target.endswith("/") else target))
        else:
            assert instruction in ("WORKDIR", "USER", "VOLUME", "EXPOSE", "HEALTHCHECK", "ENTRYPOINT", "CMD")
            image.settings[instruction] = rest


def _copy(source, target):
    target.parent.mkdir(parents=True, exist_ok=True)
    if source.is_dir():
        run("cp", "-aT", source, target)
    else:
        shutil.copy(source, target)
