"""What the plan says of checkpoints and the export."""

import pytest

from shardrun.launcher.hardware import load_hardware
from shardrun.trainer.config.plan import Layout
from shardrun.trainer.planning.planner import plan_layout
from shardrun.trainer.planning.workload import Node
from support.models.workloads import workload

GIB = 2**30


def plan_70b(host_gib):
    hardware = load_hardware("8xh100-80gb")
    node = Node(hardware.devices, hardware.host.model_copy(update={"memory": host_gib * GIB}))
    layout = Layout(backend="fsdp", processes_per_node=8, nodes=4)
    return plan_layout(workload("70b", "lora=false"), node, layout)


def test_the_copy_is_counted_where_it_fits_and_never_makes_a_plan_too_large():
    roomy, tight = plan_70b(1024), plan_70b(200)
    assert roomy.checkpoint_bytes == pytest.approx(847e9, rel=1e-3)
    assert (roomy.fits, roomy.background_saves, tight.fits, tight.background_saves) == (
        True,
        True,
        True,
        False,
    )
    assert roomy.memory.host - tight.memory.host == roomy.memory.save_copy == roomy.checkpoint_bytes / 4
    assert "does not fit" in tight.reasons["background_saves"]


def test_the_export_holds_the_embeddings_and_a_layer_or_two():
    """Its check has those in fp32 as well."""
    assert 2 * 128256 * 8192 * (2 + 4) < plan_70b(1024).export_host_bytes < 20 * GIB
