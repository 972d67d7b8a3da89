"""The parser that spares `ask` and `serve` from loading Typer must agree with the Typer declarations."""

import inspect
from unittest import mock

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.main import get_command
from typer.testing import CliRunner

from raspireader_pad.cli import build_app, client, service
from raspireader_pad.cli.ask import parse_ask_arguments, run_ask
from raspireader_pad.cli.serve import parse_serve_arguments, run_serve

APP = build_app(["ask"])
OPTIONS = [name for parameter in get_command(APP).commands["ask"].params for name in parameter.opts]
VALUES = ["", "0", "7", "0.5", "101", "601", "-1", "nan", "strict", "jpeg2000", "a=b", "--json"]
ARGUMENTS = st.lists(
    st.tuples(st.sampled_from(OPTIONS))
    | st.tuples(st.sampled_from(OPTIONS), st.sampled_from(VALUES))
    | st.tuples(st.builds("{}={}".format, st.sampled_from(OPTIONS), st.sampled_from(VALUES))),
    max_size=2,
).map(lambda groups: [argument for group in groups for argument in group])


@settings(max_examples=300)
@given(ARGUMENTS)
def test_accepted_arguments_mean_the_same_to_typer(arguments):
    if (parameters := parse_ask_arguments(arguments)) is None:
        return
    with mock.patch.object(client, "run_ask", return_value=0) as typer_call:
        assert CliRunner().invoke(APP, ["ask", *arguments]).exit_code == 0
    defaults = {name: parameter.default for name, parameter in inspect.signature(run_ask).parameters.items()}
    assert typer_call.call_args.kwargs == defaults | parameters


@pytest.mark.parametrize("option", OPTIONS)
def test_every_option_is_parsed_without_typer(option):
    candidates = [[option], *([option, value] for value in VALUES)]
    assert any(parse_ask_arguments(arguments) for arguments in candidates)


def test_serve_options_mean_the_same_to_typer():
    app, arguments = build_app(["serve"]), []
    for parameter in get_command(app).commands["serve"].params:
        arguments.append(parameter.opts[0] if parameter.is_flag else f"{parameter.opts[0]}={parameter.name}")
    with mock.patch.object(service, "run_serve") as typer_call:
        assert CliRunner().invoke(app, ["serve", *arguments]).exit_code == 0
    assert typer_call.call_args.kwargs == parse_serve_arguments(arguments)
    assert typer_call.call_args.kwargs.keys() == inspect.signature(run_serve).parameters.keys()
