"""The chat template with which a run renders its prompts."""

import json
import string
from datetime import datetime

# transformers passes only plain data to a template, so the clock is replaced by a macro.
_FIXED_CLOCK = """\
{%- macro strftime_now(format) -%}
  {%- for part in format.split("%%") -%}
    {%- set text = namespace(value=part) -%}
    {%- for code, value in DIRECTIVES -%}
      {%- set text.value = text.value.replace(code, value) -%}
    {%- endfor -%}
    {{- text.value + ("" if loop.last else "%") -}}
  {%- endfor -%}
{%- endmacro %}"""


def with_fixed_date(template: str, now: datetime) -> str:
    """The template, in which `strftime_now` formats `now` and not the time of the call."""
    if "strftime_now" not in template:
        return template
    codes = [f"%{flag}{letter}" for flag in ("", "-") for letter in string.ascii_letters]
    directives = json.dumps([(code, now.strftime(code)) for code in codes], ensure_ascii=False)
    # Jinja drops the one line break that follows a block.
    return f"{_FIXED_CLOCK.replace('DIRECTIVES', directives)}\n{template}"
