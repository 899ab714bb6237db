"""Holds README.md and docs/ against each other, the source tree and the programs."""

import json
import re
from functools import cache
from pathlib import Path

import pytest
from harness import ROOT, ZRUN, run

DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
SOURCE_FOLDERS = sorted(
    {".ci", "bench", "cmake", "docs", "include", "package"}.union(
        path.parent.name for path in ROOT.glob("*/CMakeLists.txt")
    )
)
CODE_BLOCK = re.compile(r"^```(\w*)\n(.*?)^```$", re.MULTILINE | re.DOTALL)
FLAG = re.compile(r"(?<![\w-])--[a-z][\w-]*")
SUBCOMMANDS = {
    "zrun": ["train", "plan", "probe", "preview", "evaluate", "generate", "merge", "track", "doctor"],
    "zckpt": ["inspect", "verify", "diff", "export", "pull"],
    "zupload": [],
}


def prose(page):
    return CODE_BLOCK.sub("", page.read_text())


def code_spans(text):
    return re.findall(r"`([^`]+)`", text)


def blocks(page, language):
    return [text for kind, text in CODE_BLOCK.findall(page.read_text()) if kind == language]


def commands(page):
    """Whatever may be one: the lines of shell blocks, and code in the text."""
    lines = "".join(blocks(page, "sh")).replace("\\\n", " ").splitlines()
    return [line.split(" #")[0] for line in lines] + code_spans(prose(page))


def section(name, heading):
    [text] = re.findall(rf"^## {heading}\n(.*?)(?=^## |\Z)", (DOCS / name).read_text(), re.M | re.S)
    return text


def column(text, heading):
    """The cells below this heading, in every table of the text that has it."""
    cells = []
    for table in re.findall(r"(?:^\|.*\n)+", text, re.MULTILINE):
        head, _, *rows = ([cell.strip() for cell in line.split("|")] for line in table.splitlines())
        if heading in head:
            cells += [row[head.index(heading)] for row in rows]
    return "\n".join(cells)


@cache
def anchors(page):
    headings = re.findall(r"^#+ (.*)", prose(page), re.MULTILINE)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@cache
def sources():
    files = (file for folder in SOURCE_FOLDERS for file in (ROOT / folder).rglob("*"))
    return {file: file.read_text() for file in files if file.suffix in (".cpp", ".h", ".py", ".sh", ".cfg")}


@cache
def config_keys():
    """test_key_table.py checks that the page is current."""
    return set(code_spans(column((DOCS / "configuration.md").read_text(), "Key")))


@cache
def help_of(program, *words):
    result = run([Path(ZRUN).with_name(program), *words, "--help"], ROOT)
    assert result.returncode == 0, result.stderr
    return result.stdout


def options_of(program, *words):
    listed = re.findall(r"^ +(?:-\w, +)?(--[a-z][\w-]*)", help_of(program, *words), re.MULTILINE)
    return set(listed) - {"--help", "--version"}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
class TestEachPage:
    def test_its_links_and_anchors_resolve(self, page):
        broken = []
        for link in re.findall(r"\]\((?!https?:)([^) ]+)", prose(page)):
            path, _, anchor = link.partition("#")
            target = page.parent / path if path else page
            if not target.exists() or (anchor and anchor not in anchors(target.resolve())):
                broken.append(link)
        assert broken == []

    def test_the_source_paths_that_it_names_exist(self, page):
        in_source = re.compile(rf"(?<![\w./-])(?:{'|'.join(map(re.escape, SOURCE_FOLDERS))})/[\w./*-]*")
        paths = [path for text in commands(page) for path in in_source.findall(text)]
        # A word in capitals stands for something of the reader's.
        paths = [path for path in paths if not re.search(r"/[A-Z]{3,}-", path)]
        assert [path for path in paths if not any(ROOT.glob(path.rstrip("/")))] == []

    def test_its_commands_use_real_options_and_keys(self, page):
        unknown = []
        for command in commands(page):
            for program, rest in re.findall(r"(?:^|[ /])(zrun|zupload|zckpt) ([^&|;]*)", command):
                words = [word for word in rest.split()[:1] if word in SUBCOMMANDS[program]]
                known = options_of(program, *words) | {"--help", "--version"}
                if program == "zrun":
                    keys = {f"--{no}{key}" for key in config_keys() | {"key"} for no in ("", "no-")}
                    known |= keys | {key.replace("_", "-") for key in keys}
                unknown += [f"{flag} in {command}" for flag in FLAG.findall(rest) if flag not in known]
        assert unknown == []


def test_the_readme_leads_to_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)\)", (ROOT / "README.md").read_text()))
    assert linked == {page.name for page in DOCS.glob("*.md")}


def test_the_pages_that_the_code_names_exist():
    named = {name for text in sources().values() for name in re.findall(r"\bdocs/([\w-]+\.md)", text)}
    assert "configuration.md" in named
    assert named <= {page.name for page in PAGES}


@pytest.mark.parametrize(
    ("command", "page", "heading"),
    [
        ("zupload", "hub.md", "zupload"),
        ("zckpt pull", "hub.md", "zckpt pull"),
        ("zckpt inspect", "zckpt.md", "inspect"),
        ("zckpt verify", "zckpt.md", "verify"),
        ("zckpt diff", "zckpt.md", "diff"),
        ("zckpt export", "zckpt.md", "export"),
        ("zrun plan", "memory.md", "The plan"),
        ("zrun probe", "memory.md", "The probe"),
        ("zrun evaluate", "evaluating.md", "zrun evaluate"),
        ("zrun generate", "evaluating.md", "zrun generate"),
    ],
)
def test_a_commands_section_names_exactly_its_options(command, page, heading):
    named = set(FLAG.findall(CODE_BLOCK.sub("", section(page, heading))))
    assert named
    assert named == options_of(*command.split())


@pytest.mark.parametrize("program", ["zrun", "zckpt"])
def test_every_subcommand_is_shown(program):
    listed = re.findall(r"^  (\w+)  ", help_of(program).partition("Commands:")[2].split("\n\n")[0], re.M)
    assert sorted(listed) == sorted(SUBCOMMANDS[program])
    shown = "\n".join(command for page in PAGES for command in commands(page))
    assert [word for word in listed if f"{program} {word}" not in shown] == []


def test_the_options_that_replace_those_of_hf_upload_exist():
    named = set(FLAG.findall(column((DOCS / "from-hf-upload.md").read_text(), "With zrun")))
    assert named
    assert named <= options_of("zupload")


def test_the_quick_start_shows_the_example_as_it_is():
    example = re.sub(r"^#.*\n", "", (ROOT / "examples" / "tiny.cfg").read_text(), flags=re.MULTILINE)
    assert blocks(DOCS / "quickstart.md", "yaml") == [example]


def test_each_limit_is_the_constant_that_it_links_to():
    units = {"": 1, "KiB": 2**10, "MiB": 2**20, "GiB": 2**30, "GB": 10**9}
    sizes = section("limits.md", "Sizes")
    limits = re.findall(r'\[([\d,^]+) ?(\w*)\]\(\.\./(\S+) "(\w+)"\)', sizes)
    assert len(limits) == sizes.count("](") > 0
    for figure, unit, path, name in limits:
        base, _, power = figure.replace(",", "").partition("^")
        [value] = re.findall(rf"constexpr [\w:]+ {name} = ([^;]+);", sources()[ROOT / path])
        as_python = value.replace("'", "").replace("int64_t{1}", "1")
        constant = eval(as_python, {"kibi": 2**10, "mebi": 2**20, "gibi": 2**30})
        assert int(base) ** int(power or 1) * units[unit] == constant, name


def test_the_estimates_for_gpus_are_those_of_the_planner():
    text = section("performance.md", "Estimates for GPUs")
    [(_, command)] = CODE_BLOCK.findall(text)
    rows = re.findall(r"^\| ([\d,]+) \| (\d) \| (\S+) \| (\S+) \|$", text, re.MULTILINE)
    assert rows
    for gpus, stage, *figures in rows:
        flags = ["--ranks", gpus.replace(",", ""), f"--zero_stage={stage}", "--json"]
        words = re.sub(r"--ranks \d+|--zero_stage=\d", "", command).split()
        plan = json.loads(run([ZRUN, *words[1:], *flags], ROOT).stdout)
        estimate = plan["estimates"][-1]
        assert figures == [f"{plan['peak_bytes'] / 2**30:.1f}", f"{estimate['scaling']:.0%}"]


def test_the_functions_of_the_architecture_page_are_in_the_files_beside_them():
    places = re.findall(r"`([\w:]+)`\s+\(`([\w/]+\.(?:cpp|h))`\)", prose(DOCS / "architecture.md"))
    assert places
    missing = [
        (name, path)
        for name, path in places
        if not all(re.search(rf"\b{part}\b", sources().get(ROOT / path, "")) for part in name.split("::"))
    ]
    assert missing == []
