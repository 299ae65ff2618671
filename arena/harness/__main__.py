"""The command line. docs/arena.md describes it."""

import argparse
import asyncio
import dataclasses
import datetime
import json
import shlex
import shutil
import signal
import sys
from pathlib import Path

import yaml

from . import REPOSITORY, Json, trace
from .comparison import Page
from .floor import floor
from .manifests import node_class
from .runs import run
from .scenarios import SCENARIOS
from .scenarios.bursts import BURSTS
from .world import Settings

JOINER = shlex.quote(str(REPOSITORY / "target/release/joiner-aws"))
JOINER_CRDS = REPOSITORY / "deploy/charts/joiner-crd/files/crds.json"


def command_line(text: str) -> str:
    if not shlex.split(text) or not shutil.which(shlex.split(text)[0]):
        raise argparse.ArgumentTypeError(
            f"{text!r} is no program; build Joiner with `cargo build --release -p joiner-aws`"
        )
    return text


def existing_path(text: str) -> Path:
    if not Path(text).exists():
        raise argparse.ArgumentTypeError(f"{text} does not exist")
    return Path(text).resolve()


def variable(text: str) -> tuple[str, str]:
    name, has_value, value = text.partition("=")
    if not name or not has_value:
        raise argparse.ArgumentTypeError(f"write {text!r} as NAME=VALUE")
    return name, value


def add_run_options(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("scenarios", nargs="+", metavar="SCENARIO", help="a name, or `quick` for all the quick ones")
    parser.add_argument(
        "--controller", type=command_line, default=JOINER, help="its command line; Joiner's release build"
    )
    parser.add_argument("--crds", type=existing_path, default=JOINER_CRDS, help="a file or folder; Joiner's own CRDs")
    parser.add_argument(
        "--env", type=variable, action="append", default=[], metavar="NAME=VALUE", help="for controllers"
    )
    parser.add_argument("--trace", type=existing_path, help="the file of pods that `jobs` needs")
    parser.add_argument("--stock-role", action="store_true", help="grant only what Karpenter's chart grants")
    parser.add_argument("--keep", action="store_true", help="keep the logs of a run that passes")
    parser.add_argument("--at-once", type=int, choices=range(1, 9), default=1, metavar="N", help="spoils the timings")


def make_parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser(prog="scripts/arena")
    verbs = parser.add_subparsers(dest="verb", required=True)
    verbs.add_parser("list", help="name the scenarios")
    verbs.add_parser("export", help="print a burst's manifests").add_argument("burst", choices=BURSTS)
    verbs.add_parser("floor", help="print a lower bound on a burst's bill").add_argument("burst", choices=BURSTS)
    running = verbs.add_parser("run", help="run scenarios on one controller, and print a line of JSON for each")
    add_run_options(running)
    running.add_argument("--peer", type=command_line, help="the other controller, for `swap` and `take-over`")
    comparing = verbs.add_parser("compare", help="run scenarios on Joiner and Karpenter in turn, and update a page")
    add_run_options(comparing)
    comparing.add_argument("--karpenter", type=command_line, required=True, help="its command line")
    comparing.add_argument("--karpenter-crds", type=existing_path, help="its own CRDs, if it is not to use --crds")
    comparing.add_argument("--page", type=existing_path, default=REPOSITORY / "docs/performance.md")
    return parser


def chosen_scenarios(options: argparse.Namespace) -> list[str]:
    """Raises ValueError for a mistake that would otherwise show only after the earlier scenarios have run."""
    names: list[str] = []
    for name in options.scenarios:
        if name == "quick":
            names += [each for each, scenario in SCENARIOS.items() if scenario.is_quick]
        elif name in SCENARIOS:
            names.append(name)
        else:
            raise ValueError(f"there is no scenario {name!r}; `scripts/arena list` names them")
    if "jobs" in names and not options.trace:
        raise ValueError("the scenario jobs needs --trace; docs/arena.md says where to get that file")
    for name in ("swap", "take-over"):
        if name in names and options.verb == "run" and not options.peer:
            raise ValueError(f"the scenario {name} needs --peer")
    if options.trace:
        trace.read_jobs(options.trace)
    return names


def settings_of(options: argparse.Namespace, peer: str | None) -> Settings:
    return Settings(options.controller, options.crds, peer, dict(options.env), options.stock_role, options.trace)


async def run_all(names: list[str], options: argparse.Namespace) -> bool:
    places = asyncio.Semaphore(options.at_once)

    async def run_in_turn(name: str) -> bool:
        async with places:
            report = await run(name, settings_of(options, options.peer), options.keep)
        print(json.dumps(report), flush=True)
        return bool(report["ok"])

    return all(await asyncio.gather(*map(run_in_turn, names)))


async def compare_all(names: list[str], page: Page, options: argparse.Namespace) -> bool:
    """Returns whether Joiner has passed them all. The page is written after each pair of runs."""
    joiner = settings_of(options, peer=options.karpenter)
    crds = options.karpenter_crds or options.crds
    karpenter = dataclasses.replace(joiner, command=options.karpenter, peer=options.controller, crds=crds)
    places = asyncio.Semaphore(options.at_once)

    async def compare_in_turn(name: str) -> None:
        result: Json = {"date": datetime.date.today().isoformat(), "at_once": options.at_once}
        async with places:
            for controller, settings in (("joiner", joiner), ("karpenter", karpenter)):
                report = await run(name, settings, options.keep)
                print(json.dumps({"controller": controller} | report), flush=True)
                result[controller] = {key: value for key, value in report.items() if key not in ("scenario", "logs")}
        page.record(name, result)

    await asyncio.gather(*map(compare_in_turn, names))
    return all(page.results[name]["joiner"]["ok"] for name in names)


def print_scenarios() -> None:
    for name, scenario in SCENARIOS.items():
        print(f"{name:25}{'quick' if scenario.is_quick else '':7}{scenario.summary}")


def print_manifests(name: str) -> None:
    objects = [node_class(), BURSTS[name].pool, *BURSTS[name].workload]
    # Shared parts would otherwise be written as YAML aliases.
    yaml.safe_dump_all(json.loads(json.dumps(objects)), sys.stdout)


def main() -> int:
    parser = make_parser()
    options = parser.parse_args()
    if options.verb == "list":
        print_scenarios()
    elif options.verb == "export":
        print_manifests(options.burst)
    elif options.verb == "floor":
        print(floor(BURSTS[options.burst].workload, BURSTS[options.burst].pool))
    else:
        try:
            names = chosen_scenarios(options)
            page = Page(options.page) if options.verb == "compare" else None
        except (OSError, ValueError) as error:
            parser.error(str(error))
        # The servers are then stopped on SIGTERM too.
        signal.signal(signal.SIGTERM, signal.default_int_handler)
        has_passed = asyncio.run(compare_all(names, page, options) if page else run_all(names, options))
        return 0 if has_passed else 1
    return 0


if __name__ == "__main__":
    sys.exit(main())
