"""A program that renders one chat template: JSON on standard input, JSON on standard output.

It has one result for each case. For a case without variables, it only parses the template, and
names those that it reads.

Jinja's sandbox keeps a template from Python, but not from `9 ** 9 ** 9`. A process of its own can
be given a memory limit and be killed. This file is run by path, and imports nothing of ggmlkit.
"""

import json
import sys
import time
from contextlib import suppress
from functools import cache
from typing import Any, NoReturn


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def _to_json(value: Any, ensure_ascii: bool = False, **options: Any) -> str:
    return json.dumps(value, ensure_ascii=ensure_ascii, **options)


def main() -> None:
    job = json.load(sys.stdin)
    sys.path[:] = job["path"]
    from jinja2 import nodes
    from jinja2.ext import Extension
    from jinja2.sandbox import ImmutableSandboxedEnvironment

    class Generation(Extension):
        """transformers' {% generation %} block, which only marks text for training."""

        tags = {"generation"}  # noqa: RUF012

        def parse(self, parser: Any) -> Any:
            next(parser.stream)
            return parser.parse_statements(("name:endgeneration",), drop_needle=True)

    with suppress(ImportError, ValueError, OSError):  # not every system has these limits
        import resource

        resource.setrlimit(resource.RLIMIT_CPU, (job["seconds"] + 1,) * 2)
        resource.setrlimit(resource.RLIMIT_AS, (job["memory"],) * 2)
    environment = ImmutableSandboxedEnvironment(
        trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols", Generation]
    )
    environment.filters["tojson"] = _to_json
    environment.globals |= {"raise_exception": _refuse, "strftime_now": time.strftime}

    @cache
    def compiled() -> Any:
        return environment.from_string(job["template"])

    def result(variables: Any) -> dict[str, str]:
        try:
            if variables is None:
                names = environment.parse(job["template"]).find_all(nodes.Name)
                text = " ".join({name.name for name in names})
            else:
                text = compiled().render(variables)
        except Exception as error:
            return {"error": f"{type(error).__name__}: {error}"[:300]}
        if len(text) > job["growth"] + 2 * len(json.dumps(variables)):
            return {"error": "its output is too long"}
        return {"text": text}

    json.dump([result(variables) for variables in job["cases"]], sys.stdout)


if __name__ == "__main__":
    main()
