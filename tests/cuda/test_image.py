import re

from tests.cuda.stand_in.machine import H100
from tests.support.processes import ROOT


def test_the_image_installs_flashinfers_compiled_kernels_on_a_machine_with_no_card(machine_with):
    """The download itself needs the network, so this tries the Dockerfile's command as a dry run."""
    (command,) = re.findall(r"^RUN (.* download-kernels)$", (ROOT / "cluster/Dockerfile").read_text(), re.MULTILINE)
    output = machine_with(H100, count=0).run(*command.split(), "--dry-run")
    assert "flashinfer-cubin==" in output and "flashinfer-jit-cache==" in output
