"""The `model` command group: `inspect`, `install`, `rollback`, `list`, `keygen` and `sign`."""

import logging
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from raspireader_pad.cli.options import ConfigOption, JsonFlag, StateDirOption
from raspireader_pad.cli.output import escape_unprintable, print_json
from raspireader_pad.config import load_config
from raspireader_pad.errors import ModelError
from raspireader_pad.verdict import DEFAULT_LEVEL

if TYPE_CHECKING:
    from raspireader_pad.scoring.manifest import ErrorRate, Manifest
    from raspireader_pad.service.model_installer import ModelChange

log = logging.getLogger(__name__)

model_commands = typer.Typer(
    help="Inspect, sign, install, list and roll back models.", no_args_is_help=True, rich_markup_mode=None
)


@model_commands.command("inspect")
def inspect_model(
    model: Annotated[
        str | None,
        typer.Argument(metavar="MODEL", help="A model directory, or 'demo'. Default: the installed model."),
    ] = None,
    config_path: ConfigOption = None,
    state_dir: StateDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Verify a model's checksums, and print its manifest. With model_keys, also check its signature."""
    from raspireader_pad.scoring.model import locate_model, require_signature

    config = load_config(config_path, state_dir=state_dir)
    directory = locate_model(model, Path(config.state_dir))
    print_model_summary(directory, as_json=as_json)
    try:
        require_signature(directory, config.model_keys)
    except ModelError as error:  # only a warning, because a model is inspected before it is signed
        log.warning("warning: these figures are not authenticated: %s", escape_unprintable(error))


@model_commands.command("install")
def install_model(
    model: Annotated[str, typer.Argument(metavar="MODEL", help="A model directory, or 'demo'.")],
    config_path: ConfigOption = None,
    state_dir: StateDirOption = None,
    as_json: JsonFlag = False,
) -> None:
    """Verify and install a model. A running daemon switches to it without losing a request."""
    from raspireader_pad.scoring.model import locate_model
    from raspireader_pad.service.model_installer import ModelInstaller

    change = ModelInstaller(config_path, state_dir).install_model(locate_model(model))
    _print_model_change("Installed", change, as_json=as_json)


@model_commands.command("rollback")
def roll_back_model(
    config_path: ConfigOption = None, state_dir: StateDirOption = None, as_json: JsonFlag = False
) -> None:
    """Restore the model that the installed model replaced."""
    from raspireader_pad.service.model_installer import ModelInstaller

    change = ModelInstaller(config_path, state_dir).roll_back_model()
    _print_model_change("Rolled back to", change, as_json=as_json)


@model_commands.command("list")
def list_models(
    config_path: ConfigOption = None, state_dir: StateDirOption = None, as_json: JsonFlag = False
) -> None:
    """List the installed model and the models retained for rollback."""
    from raspireader_pad.scoring.store import ModelStore

    models = ModelStore(Path(load_config(config_path, state_dir=state_dir).state_dir)).list_models()
    for model in models:
        if as_json:
            print_json(model)
        else:
            print(f"{model.digest}  {model.role:<9}  installed {model.installed_at:%Y-%m-%d %H:%M} UTC")
    if not (models or as_json):
        print("No model is installed.")


@model_commands.command("keygen")
def generate_signing_key(
    base_path: Annotated[Path, typer.Argument(metavar="NAME", help="Writes NAME.pem and NAME.pub.")],
    as_json: JsonFlag = False,
) -> None:
    """Generate an Ed25519 key pair for signing models."""
    from raspireader_pad.scoring.signatures import compute_key_id, create_signing_key, load_verification_key

    public_file, secret_file = create_signing_key(base_path)
    key_id = compute_key_id(load_verification_key(public_file))
    if as_json:
        print_json({"key_id": key_id, "public_file": str(public_file), "secret_file": str(secret_file)})
    else:
        print(escape_unprintable(f"Public key {key_id}, for model_keys on each reader: {public_file}"))
        print(escape_unprintable(f"Private key, for model sign: {secret_file}"))


@model_commands.command("sign")
def sign_model(
    directory: Annotated[Path, typer.Argument(metavar="MODEL", help="A model directory.")],
    key_path: Annotated[Path, typer.Option("--key", metavar="FILE", help="The .pem file from model keygen.")],
    as_json: JsonFlag = False,
) -> None:
    """Verify a model's checksums, and add a signature. Its digest and other signatures are unchanged."""
    from raspireader_pad.scoring.model import Model
    from raspireader_pad.scoring.signatures import write_signature

    model = Model.read(directory)
    key_id = write_signature(directory, model.sha256, key_path)
    if as_json:
        print_json({"digest": model.digest, "sha256": model.sha256, "key_id": key_id})
    else:
        print(f"Signed {model.sha256} with the key {key_id}.")


def _print_model_change(action: str, change: "ModelChange", *, as_json: bool) -> None:
    if as_json:
        print_json(change)
    elif change.serving is None:
        print(f"{action} {change.digest}. No daemon is running.")
    elif change.serving == change.digest:
        print(f"{action} {change.digest}, and the daemon is serving it.")
    else:
        print(f"{action} {change.digest}, but the daemon is configured to use {change.serving}.")


def print_model_summary(directory: Path, *, as_json: bool) -> None:
    """Print the training data, inputs, error rates, members and notes of the model in `directory`."""
    from raspireader_pad.scoring.manifest import OperatingPoint
    from raspireader_pad.scoring.model import Model

    model = Model.read(directory)
    if as_json:
        print_json(model.build_summary())
        return
    manifest, training_data = model.manifest, model.manifest.training_data
    default = manifest.levels.get(DEFAULT_LEVEL) or OperatingPoint(
        threshold=manifest.threshold, bpcer=manifest.bpcer, apcer=manifest.apcer
    )
    lines = [
        f"Model      {model.digest}, recipe {manifest.recipe}, seed {manifest.seed}",
        f"SHA-256    {model.sha256}",
        f"Data       {'SIMULATED' if manifest.simulated else 'real'}: "
        f"{training_data.live_count} live of {training_data.live_subject_count} subjects, "
        f"{sum(training_data.spoof_counts.values())} spoofs of {training_data.spoof_subject_count}",
        f"Inputs     {_format_inputs(manifest)}",
        f"Threshold  {manifest.threshold:.4f}, for a target BPCER of {100 * manifest.target_bpcer:g}%",
        f"BPCER      {_format_error_rate(default.bpcer)}",
        f"APCER      {_format_error_rate(default.apcer)}"
        + (f" of the worst material, {default.worst_material}" if default.worst_material else ""),
        f"Unseen     {_format_error_rate(default.unseen_apcer)}: APCER of a material left out of training",
    ]
    if manifest.press and manifest.members:
        lines += [
            f"With press BPCER {_format_error_rate(manifest.press.bpcer)}",
            f"           APCER {_format_error_rate(manifest.press.apcer)}",
        ]
    lines += ["", *_format_level_table(manifest), "", *_format_member_table(manifest), "", *manifest.notes]
    print("\n".join(map(escape_unprintable, lines)).rstrip())


def _format_inputs(manifest: "Manifest") -> str:
    descriptions = [
        f"{view} ({'colour' if spec.colour else 'grey'}, "
        f"{'about ' if spec.ppi_estimated else ''}{spec.ppi:g} ppi)"
        for view, spec in manifest.inputs.items()
    ]
    if press := manifest.press:
        descriptions.append(f"{'optionally ' if manifest.inputs else ''}a press clip ({press.descriptor})")
    return ", ".join(descriptions)


def _format_level_table(manifest: "Manifest") -> list[str]:
    lines = [f"{'Level':<20}{'Threshold':>10}{'BPCER':>8}{'APCER':>8}{'Unseen':>8}"]
    for level, point in manifest.levels.items():
        rates = (
            f"{rate.value:.1%}" if rate else "-" for rate in (point.bpcer, point.apcer, point.unseen_apcer)
        )
        lines.append(f"{level:<20}{point.threshold:>10.4f}" + "".join(f"{rate:>8}" for rate in rates))
    return lines


def _format_member_table(manifest: "Manifest") -> list[str]:
    rows = [
        (
            member.name,
            member.weight,
            member.live_only_weight,
            member.veto_z_score,
            member.teer,
            member.multiply_adds,
        )
        for member in manifest.members
    ]
    if press := manifest.press:
        rows.append((press.name, press.weight, 0.0, None, press.teer, press.multiply_adds))
    lines = [
        f"{'Member':<20}{'Weight':>8}{'Live-only':>11}{'Veto':>7}{'TEER':>8}{'Million multiply-adds':>23}"
    ]
    for name, weight, live_only_weight, veto_z_score, teer, multiply_adds in rows:
        veto_text = f"{veto_z_score:.1f}" if veto_z_score else "-"
        teer_text = "-" if teer is None else f"{teer:.1%}"
        weights_text = f"{weight:>8.2f}{live_only_weight:>11.2f}"
        lines.append(f"{name:<20}{weights_text}{veto_text:>7}{teer_text:>8}{multiply_adds / 1e6:>23.1f}")
    return lines


def _format_error_rate(rate: "ErrorRate | None") -> str:
    if rate is None:
        return "unmeasured"
    bounds = f"95% bounds {rate.low:.1%} to {rate.high:.1%}"
    return f"{rate.value:.1%} ({bounds}) on {rate.count} held-out presentations"
