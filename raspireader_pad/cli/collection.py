"""Commands that manage a collection of labelled captures: `collect`, `review`, `export` and `erase`."""

import sys
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Literal

import typer

from raspireader_pad.cli.options import ConfigOption, JsonFlag, ModelOption, ReaderOption, StateDirOption
from raspireader_pad.cli.output import escape_unprintable, format_result, print_json
from raspireader_pad.config import Config, load_config
from raspireader_pad.errors import ConfigError

if TYPE_CHECKING:
    from raspireader_pad.setup.export import ExportRecord
    from raspireader_pad.setup.review import KeptCapture, KeptCaptures

_CollectionArgument = Annotated[
    Path,
    typer.Argument(
        metavar="COLLECTION",
        help="A directory created by `collect` or the setup page, or one of kept captures.",
    ),
]
_PersonOption = Annotated[str | None, typer.Option("--person", metavar="PSEUDONYM", help="Only this person.")]


def collect_captures(
    output_directory: Annotated[
        Path, typer.Argument(metavar="OUT", help="A new directory, or an existing collection to resume.")
    ],
    person_count: Annotated[
        int | None,
        typer.Option(
            "--people", min=1, help="Stop when OUT has this many people. Without cameras, the default is 6."
        ),
    ] = None,
    pseudonym: _PersonOption = None,
    finger_count: Annotated[
        int | None, typer.Option("--fingers", help="Fingers per person. Default: 4.")
    ] = None,
    impression_count: Annotated[
        int | None, typer.Option("--impressions", help="Captures per finger and per spoof. Default: 2.")
    ] = None,
    materials_text: Annotated[
        str | None,
        typer.Option(
            "--materials",
            metavar="A,B",
            help="Spoof materials, or 'none'. Default: gelatin,woodglue,playdoh.",
        ),
    ] = None,
    press: Annotated[
        bool | None, typer.Option("--press/--no-press", help="Record a press clip with each capture.")
    ] = None,
    error_bound: Annotated[
        float | None,
        typer.Option("--bound", metavar="P", help="The target upper bound on error rates. Default: 0.1."),
    ] = None,
    ppi: Annotated[
        float, typer.Option("--ppi", min=250, max=4000, help="The simulated reader's resolution.")
    ] = 1900,
    config_path: ConfigOption = None,
    reader: ReaderOption = None,
    state_dir: StateDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Prompt people for their fingers and spoofs, and save the captures under pseudonyms.

    The plan is stored in OUT, so the command resumes it when run without options.
    """
    from raspireader_pad.profile import reference_profile
    from raspireader_pad.setup.collection import open_collection, read_stored_plan
    from raspireader_pad.setup.collection_plan import parse_materials
    from raspireader_pad.setup.session import open_capture_session
    from raspireader_pad.setup.terminal import TerminalCollector

    overrides = {
        "fingers": finger_count,
        "impressions": impression_count,
        "press": press,
        "bound": error_bound,
        "materials": None if materials_text is None else parse_materials(materials_text),
    }
    plan = read_stored_plan(output_directory).apply_overrides(**overrides)
    config = load_config(config_path, reader=reader, state_dir=state_dir)
    with open_capture_session(config, simulated_profile=reference_profile(ppi)) as session:
        session.require_ready(plan)
        with open_collection(output_directory, plan) as collection:
            collection.set_plan(plan)
            TerminalCollector(session, collection, _print_to_stderr).collect_people(pseudonym, person_count)
            statistics, pseudonyms = collection.compute_statistics(), collection.people
    if as_json:
        print_json({"people": pseudonyms, "tally": statistics})
    else:
        print("\n".join(statistics.format_summary()))


def review_captures(
    collection_directory: Annotated[
        Path, typer.Argument(metavar="COLLECTION", help="The collection to add to. It is created if missing.")
    ],
    capture_names: Annotated[
        list[str] | None,
        typer.Argument(metavar="CAPTURE...", help="Names from the list. Default: list them all."),
    ] = None,
    label: Annotated[
        Literal["live", "spoof"] | None, typer.Option("--label", help="Add the captures with this label.")
    ] = None,
    material: Annotated[str, typer.Option("--material", metavar="NAME", help="Of a spoof, if known.")] = "",
    pseudonym: Annotated[
        str | None, typer.Option("--person", metavar="PSEUDONYM", help="Whose finger it is, or 'new'.")
    ] = None,
    config_path: ConfigOption = None,
    model: ModelOption = None,
    state_dir: StateDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """List and explain the captures that the daemon kept, or label some and add them to a collection."""
    from raspireader_pad.setup.collection import open_collection
    from raspireader_pad.setup.collection_plan import CollectionPlan

    if (label or pseudonym or material) and not (label and pseudonym and capture_names):
        raise typer.BadParameter("to add captures, specify their names, --label and --person")
    config = load_config(config_path, model=model, state_dir=state_dir)
    kept = _open_kept_captures(config)
    captures = kept.find_captures(Path(name).name for name in capture_names or ())
    if not (label and pseudonym):
        _explain_captures(captures or kept.list_unreviewed(collection_directory), config, as_json=as_json)
        return
    with open_collection(collection_directory, CollectionPlan()) as collection:
        for capture in captures:
            pseudonym = kept.add_to_collection(capture, collection, pseudonym, label, material)
            if as_json:
                print_json({"capture": capture.name, "person": pseudonym, "label": label})
            else:
                print(f"Added {capture.name} as {label}, under {pseudonym}.", flush=True)


def _explain_captures(captures: list["KeptCapture"], config: Config, *, as_json: bool) -> None:
    from raspireader_pad.datasets.finding import find_samples
    from raspireader_pad.evaluation.batch import SampleResult, judge_samples
    from raspireader_pad.scoring.detector import Detector
    from raspireader_pad.scoring.explanation import rank_members
    from raspireader_pad.scoring.model import locate_model

    if not captures:
        _print_to_stderr(
            'No kept capture awaits review. The daemon keeps them if [captures] keep is not "none".'
        )
        return
    detector = Detector(locate_model(config.model, Path(config.state_dir)))
    samples = [sample for capture in captures for sample in find_samples(capture.path)]
    results: Iterator[SampleResult[None]] = judge_samples(detector, samples, level=config.level)
    for item in results:
        path, result = item.sample.path, item.result
        causes = [member.name for member in rank_members(detector, result) if member.is_cause]
        if as_json:
            print_json({"capture": path.name, "path": str(path), **result.to_dict(), "causes": causes})
        else:
            explanation = f"  mostly from {', '.join(causes)}" if causes else ""
            print(f"{escape_unprintable(path.name)}  {format_result(result)}{explanation}", flush=True)


def export_captures(
    collection_directory: _CollectionArgument,
    destination: Annotated[
        str, typer.Argument(metavar="DESTINATION", help="A new directory, or - for a tar archive on a pipe.")
    ],
    as_png: Annotated[
        bool, typer.Option("--png", help="Convert .frame files to PNG, for other programs.")
    ] = False,
) -> None:
    """Copy a collection, or the kept captures, off the reader. `erase` lists the copies made."""
    from raspireader_pad.setup.collection import open_collection
    from raspireader_pad.setup.review import KeptCaptures

    if destination == "-" and sys.stdout.isatty():
        raise ConfigError(
            "standard output is a terminal, but destination '-' requires a pipe, "
            "as in: ssh PI raspireader-pad export DIR - | tar x"
        )
    target = sys.stdout.buffer if destination == "-" else Path(destination)
    if (kept := KeptCaptures(collection_directory)).is_recognized():
        subject = f"{kept.export_to(target, as_png=as_png)} kept captures"
    else:
        with open_collection(collection_directory) as collection:
            collection.export_to(target, as_png=as_png)
            person_count = len(collection.people)
            subject = f"the captures of {person_count} {'person' if person_count == 1 else 'people'}"
    _print_to_stderr(f"Exported {subject}. Erase the copy when training is done.")


def erase_captures(
    collection_directory: _CollectionArgument,
    pseudonym: _PersonOption = None,
    erase_all: Annotated[bool, typer.Option("--everyone", help="All the people in the directory.")] = False,
    config_path: ConfigOption = None,
    state_dir: StateDirOption = None,
) -> None:
    """Delete one person's captures, or everyone's, including kept ones. This cannot be undone."""
    from raspireader_pad.setup.collection import open_collection
    from raspireader_pad.setup.review import KeptCaptures, erase_people

    if (pseudonym is not None) == erase_all:
        raise typer.BadParameter("specify either --person PSEUDONYM or --everyone")
    daemon_captures = _open_kept_captures(load_config(config_path, state_dir=state_dir))
    kept = KeptCaptures(collection_directory)
    if kept.is_recognized():
        if not erase_all:
            raise ConfigError(
                "kept captures have no pseudonyms; use --everyone, or name the collection instead"
            )
        capture_count = len(kept.list_captures())
        _report_erasure(f"{capture_count} kept captures", kept.erase_captures())
        return
    with open_collection(collection_directory) as collection:
        pseudonyms = collection.people if pseudonym is None else [collection.resolve_pseudonym(pseudonym)]
        _report_erasure(
            ", ".join(pseudonyms) or "nobody", erase_people(collection, pseudonyms, daemon_captures)
        )
        if erase_all and (untracked := collection.find_untracked_files()):
            reminder = f"{len(untracked)} files that collect did not create remain, such as {untracked[0]}."
            print(escape_unprintable(reminder))
    with suppress(PermissionError):  # the owner of a copy need not have access to the state directory
        if remaining := daemon_captures.list_captures():
            reminder = (
                f"{len(remaining)} kept captures remain in {daemon_captures.directory}. erase takes that too."
            )
            print(escape_unprintable(reminder))


def _open_kept_captures(config: Config) -> "KeptCaptures":
    from raspireader_pad.service.captures import get_captures_directory
    from raspireader_pad.setup.review import KeptCaptures

    return KeptCaptures(get_captures_directory(config.state_dir))


def _report_erasure(subject: str, exports: list["ExportRecord"]) -> None:
    print(f"Erased {subject}.")
    for export in exports:
        print(
            escape_unprintable(
                f"A copy was exported to {export.destination} on {export.export_date}. Erase it too."
            )
        )


def _print_to_stderr(line: str) -> None:
    print(escape_unprintable(line), file=sys.stderr, flush=True)
