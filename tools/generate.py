"""Writes the files that follow from the schema and from pyproject.toml. A test keeps them current."""

import json
import re
import tomllib
from pathlib import Path

from forge_rl.config import Config, json_schema, keys

ROOT = Path(__file__).parents[1]
NOTE = "Written by `make generate`."
LINT_NEEDS = ("chardet", "hydra-core", "omegaconf", "pydantic", "pyyaml")


def key_reference() -> str:
    lines = [
        f"<!-- {NOTE} -->",
        "# Recipe keys",
        "",
        "The [syntax and the rules](recipes.md) have their own page.",
    ]
    section = None
    for key in sorted(keys.every_key(), key=lambda key: len(key) > 1):
        owner = keys.section_at(key[:-1])
        assert owner is not None
        field = owner.model_fields[str(key[-1])]
        if section != (section := f"`{key[0]}`" if len(key) > 1 else "The top level"):
            parent = Config.model_fields[str(key[0])].description if len(key) > 1 else None
            lines += ["", f"## {section}", *["", str(parent)] * bool(parent), ""]
            lines += ["| Key | Default | Values | Meaning |", "|---|---|---|---|"]
        default = (
            "required" if field.is_required() else json.dumps(field.get_default(call_default_factory=True))
        )
        signs = {"ge": "at least", "gt": "above", "le": "at most"}
        bounds = [
            f"{words} {getattr(rule, s)}"
            for rule in field.metadata
            for s, words in signs.items()
            if hasattr(rule, s)
        ]
        name, default = ".".join(map(str, key)).replace(".0.", ".N."), default.strip('"')
        shown = default if field.is_required() else f"`{default}`"
        values = "; ".join([keys.describe(key).replace(" in [ ]", ""), *bounds])
        lines.append(f"| `{name}` | {shown} | {values} | {field.description} |")
    return "\n".join(lines) + "\n"


def generated() -> dict[Path, str]:
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = [
        each
        for name in ("fp8", "judge", "lora", "mlflow", "ray", "tensorboard")
        for each in project["optional-dependencies"][name]
    ]
    lowest = [re.sub(r">=([^,]+).*", r"==\1", each) for each in project["dependencies"] + extras]
    light = [each for each in project["dependencies"] if each.startswith(LINT_NEEDS)]
    return {
        ROOT / json_schema.FILE: json_schema.json_schema(),
        ROOT / "docs" / "keys.md": key_reference(),
        ROOT / "requirements" / "lowest.txt": "\n".join(
            [f"# The lowest versions allowed. {NOTE}", *lowest, ""]
        ),
        ROOT / "requirements" / "lint.txt": "\n".join(
            [f"# All that `forge-rl lint` needs. {NOTE}", *light, ""]
        ),
    }


if __name__ == "__main__":
    for path, text in generated().items():
        path.write_text(text)
