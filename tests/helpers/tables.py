"""The support tables of docs/models.md, from the code. Run this module to write them anew."""

import tempfile
from pathlib import Path

import ggmlc
from ggmlc.frontends.models.architectures import ARCHITECTURES, ENCODERS
from ggmlc.targets import DEVICE_NAMES, get_target
from ggmlc.weights.formats import FORMATS
from tests.helpers import cases, encoders

PAGE = Path(__file__).parents[2] / "docs" / "models.md"
MARKER = "<!-- The rest is generated: python -m tests.helpers.tables -->\n"


def table(headers, rows):
    return "".join(f"| {' | '.join(map(str, row))} |\n" for row in [headers, ["---"] * len(headers), *rows])


def reports(model, folder):
    path = model.write(Path(folder) / "model.gguf")
    return [ggmlc.inspect(path, target=target) for target in DEVICE_NAMES]


def support(model, folder):
    return ["no" if report.blockers else "yes" for report in reports(model, folder)]


def architecture_rows(folder):
    for architecture in ARCHITECTURES:
        models = {
            bool(m.keys.get("expert_count")): m
            for m in (cases.OTHERS | cases.ARCHITECTURES).values()
            if m.architecture == architecture
        }
        for experts, model in models.items():
            label = f"`{architecture}`" + (" with experts" if experts and len(models) > 1 else "")
            yield label, *support(model, folder)
    for architecture in ENCODERS:
        yield f"`{architecture}`", *support(encoders.EMBEDDERS[architecture], folder)


def type_rows(folder):
    for format in FORMATS.values():
        form = format.form
        bits = sum(form.row_size(part, 2048) for part in form.parts) / 256
        untied = cases.decoder("llama", width=256, hidden=256, layers=1).quantized(
            {**cases.Type.__members__, **cases.NewType.__members__}[format.name]
        )
        untied = untied.with_tensors({"token_embd.weight": cases.Tensor((cases.VOCABULARY, 256), kind=cases.Type.Q8_0)})
        cells = []
        for report in reports(untied, folder):
            fates = [row for row in report.target.weights if row.type == format.name]
            cells.append(", ".join(f"{row.form}{', lossy' * ('loss' in row.treatment)}" for row in fates) or "no")
        yield format.name, f"{format.row_size(2048) / 256:.3g}", f"{bits:.3g}", *cells


def op_rows():
    tables = [get_target(target).table.entries for target in DEVICE_NAMES]
    for op in sorted(set.intersection(*map(set, tables)), key=lambda op: op.__name__):
        yield op.__name__, *(" or ".join(dict.fromkeys(entry.support for entry in entries[op])) for entries in tables)


def generated():
    with tempfile.TemporaryDirectory() as folder:
        return (
            f"{MARKER}\n## Architectures\n\n{table(['Architecture', *DEVICE_NAMES], architecture_rows(folder))}\n"
            "## Types\n\nA form is the codes' type, then the size of a group that shares a scale. "
            "Bits are for each weight, in the file and in its exact form.\n\n"
            f"{table(['Type', 'Bits', 'Exact bits', *DEVICE_NAMES], type_rows(folder))}\n"
            "## Ops\n\n`ggmlc inspect MODEL --target T --json` adds each op's name, inputs, parameters and conditions "
            f"on that target.\n\n{table(['Op', *DEVICE_NAMES], op_rows())}"
        )


if __name__ == "__main__":
    PAGE.write_text(PAGE.read_text(encoding="utf-8").partition(MARKER)[0] + generated(), encoding="utf-8")
