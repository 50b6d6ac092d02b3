"""The programs in the docs run as printed."""

import re
import shlex
from unittest import mock

import pytest

from tests.support.jobs import gradwire_run, run_command, write_script
from tests.support.requirements import ROOT


def blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / "docs" / page).read_text(), re.S)


@pytest.mark.parametrize("page", ["launcher.md", "clusters.md", "sagemaker.md", "security.md"])
def test_the_opening_program(tmp_path, page):
    command, _, output = blocks(page, "console")[0].replace("\\\n", "").partition("\n")
    _, *words = shlex.split(command)
    write_script(tmp_path, blocks(page, "python")[0], words[-1])
    outcome = run_command(words, cwd=tmp_path).succeeded()
    assert sorted(outcome.stdout.splitlines()) == sorted(output.splitlines())


def test_every_option_is_documented():
    text = "".join(
        (ROOT / "docs" / page).read_text() for page in ("launcher.md", "clusters.md", "sagemaker.md")
    )
    options = set(re.findall(r"--[a-z-]+", gradwire_run("--help").stdout)) - {"--help", "--epochs"}
    assert len(options) > 20 and {option for option in options if f"{option}" not in text} == set()


def test_the_sagemaker_submission_fits_the_services_schema():
    """Nothing is sent: boto3's own description of the request is the judge."""
    from botocore.session import Session
    from botocore.validate import validate_parameters

    with mock.patch("boto3.client") as client:
        exec(next(block for block in blocks("sagemaker.md", "python") if "boto3" in block), {})
    shape = Session().get_service_model("sagemaker").operation_model("CreateTrainingJob").input_shape
    validate_parameters(client.return_value.create_training_job.call_args.kwargs, shape)
