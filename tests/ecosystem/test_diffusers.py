import pytest
import torch

from support.projects import PROGRAMS, checked, relative_error, run


@pytest.fixture(scope="module")
def runs(python, tmp_path_factory):
    folder, program = tmp_path_factory.mktemp("diffusers"), PROGRAMS / "diffusers_pipelines.py"
    run(program, "cpu", "float32", folder / "cpu", python=python, SOFTNPU_DISABLE=1)
    with checked():
        run(program, "npu", "float16", folder / "npu", python=python, host_tools=True)
    return torch.load(folder / "npu"), torch.load(folder / "cpu")


@pytest.mark.parametrize(
    ("pipeline", "fused"),
    [
        ("stable_diffusion", {"npu_fusion_attention", "npu_geglu"}),
        ("flux", {"npu_fusion_attention"}),
    ],
)
def test_images_are_the_cpus(runs, pipeline, fused):
    npu, cpu = runs
    assert npu["detected"] and not cpu["detected"]
    (images, operators), (expected, _) = npu[pipeline], cpu[pipeline]
    assert fused <= set(operators)
    # Pixels lie around a half, which would hide an error.
    assert expected.std() > 0.05
    assert relative_error(images - 0.5, expected - 0.5) < 2e-2
