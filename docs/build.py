"""Write the catalogue and the findings.

Usage: python docs/build.py [--run [STUDY ...]]

`--run` first runs the named studies and plans in configs/, or all of them, and stores each one's main tables and a plot
in results/reference/.
"""

import argparse
import io
import itertools
import shutil
import sys
import tomllib
from pathlib import Path

from PIL import Image

import mcstudy
from mcstudy.catalogue import help as catalogue_help
from mcstudy.catalogue import registry
from mcstudy.model.binding import bind_design

ROOT = Path(__file__).parent.parent
REFERENCE = ROOT / "results" / "reference"
STORED_TABLES = ("summary", "magnitudes", "extras", "plan")
NOTICE = "<!-- Written by docs/build.py. -->"


def format_table(header, rows):
    lines = [header, ["---"] * len(header), *rows]
    return "\n".join("| " + " | ".join(cell.replace("|", r"\|") for cell in line) + " |" for line in lines)


def format_code_list(names):
    return ", ".join(f"`{name}`" for name in names)


def build_design_section(design):
    parameters = [
        (f"`{name}`", catalogue_help.format_toml_value(catalogue_help.get_initial_values(design)[name]), meaning)
        for name, meaning in catalogue_help.get_parameter_descriptions(design).items()
    ]
    methods = [
        (
            f"**`{method.name}`**" if method.is_default else f"`{method.name}`",
            format_code_list(method.estimand_names),
            catalogue_help.get_description(method),
            format_code_list(
                f"{name} = {catalogue_help.format_toml_value(value)}" for name, value in method.options.items()
            ),
        )
        for method in registry.get_design_methods(design)
    ]
    return [
        f"## {design.name}",
        catalogue_help.get_description(design),
        format_table(["parameter", "default", "meaning"], parameters),
        format_table(["method", "estimands", "what it does", "options"], methods),
    ]


def build_catalogue_pages():
    """Return the index of the designs and a page for each family, by path."""
    families = {}
    for design in registry.get_designs().values():
        families.setdefault(design.module.split(".")[2], []).append(bind_design(design))
    legend = (
        "Methods in bold run by default. An estimand with `*` stands for several, one for each number. "
        "[Study files](../studies.md) explains units and distributions, and [the catalogue](../catalogue.md) lists "
        "the other families."
    )
    pages = {}
    rows = []
    for family, designs in sorted(families.items()):
        title = sys.modules[f"mcstudy.catalogue.{family}"].__doc__.removesuffix(".")
        path = f"catalogue/{family.replace('_', '-')}.md"
        pages[path] = [f"# {title}", legend, *itertools.chain(*map(build_design_section, designs))]
        rows.append((f"[{title}]({path})", ", ".join(f"[`{design.name}`]({path}#{design.name})" for design in designs)))
    introduction = (
        "Each page gives the parameters, methods and estimands of one family of designs. `mcstudy designs NAME` prints "
        "the same, and `mcstudy new NAME` a study file."
    )
    return pages | {"catalogue.md": ["# The catalogue", introduction, format_table(["family", "designs"], rows)]}


def run_config(config, jobs=None):
    execute = mcstudy.plan if "plan" in tomllib.loads(config.read_text("utf-8")) else mcstudy.run
    return execute(config, jobs=jobs, progress=False)


def save_plot(figure, path):
    """Save `figure` as a palette PNG, which is a third of the size."""
    buffer = io.BytesIO()
    figure.savefig(buffer, format="png", dpi=100)
    Image.open(buffer).convert("RGB").quantize(128).save(path, optimize=True)


def read_findings():
    return tomllib.loads((ROOT / "docs" / "findings.toml").read_text("utf-8"))


def store_reference_results(name, finding):
    print(name, file=sys.stderr)
    results = run_config(ROOT / "configs" / f"{name}.toml")
    directory = REFERENCE / name
    shutil.rmtree(directory, ignore_errors=True)
    directory.mkdir(parents=True)
    for table_name in STORED_TABLES:
        if len(table := getattr(results, table_name)):
            table.to_parquet(directory / f"{table_name}.parquet", compression="zstd")
    save_plot(results.plot(**finding.get("plot", {})), directory / "plot.png")


def build_findings_page():
    introduction = (
        "What each study in `configs/` found. `python docs/build.py --run` runs them all again, and writes the "
        "tables and plots in `results/reference/`."
    )
    paragraphs = ["# Findings", introduction]
    for name, finding in read_findings().items():
        paragraphs += [
            f"## {finding['title']}",
            f"{finding['finding']} ([{name}.toml](../configs/{name}.toml))",
            f"![{finding['title']}](../results/reference/{name}/plot.png)",
        ]
    return paragraphs


def render_pages():
    """Return the text of every generated page, by its path within docs/."""
    pages = build_catalogue_pages() | {"findings.md": build_findings_page()}
    return {path: "\n\n".join([NOTICE, *paragraphs]) + "\n" for path, paragraphs in pages.items()}


def main():
    findings = read_findings()
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--run", nargs="*", choices=findings, metavar="STUDY")
    names = parser.parse_args().run
    for name in () if names is None else names or findings:
        store_reference_results(name, findings[name])
    (ROOT / "docs" / "catalogue").mkdir(exist_ok=True)
    for path, text in render_pages().items():
        (ROOT / "docs" / path).write_text(text, encoding="utf-8")


if __name__ == "__main__":
    main()
