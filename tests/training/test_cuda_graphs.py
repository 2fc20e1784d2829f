"""Training passes that are replayed as CUDA graphs."""

import pytest
import torch

from tests.training import small


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA device")
@pytest.mark.parametrize("family", ["detr", "grounding-dino"])
def test_replayed_gradients_match_eager_gradients(family):
    settings = small.make_settings(family, augmentation="none")
    scenes, gradients, batches = [small.make_scenes()], [], None
    for cuda_graphs in (True, False):
        trainer, sampler, _ = small.assemble_trainer(
            scenes, family, device="cuda", cuda_graphs=cuda_graphs, **settings
        )
        batches = batches or sampler[0].batches
        for _ in range(4):  # two eager passes, the capture, and one more replay
            trainer.compute_gradients(batches)
        gradients.append(small.get_gradients(trainer))
    torch.testing.assert_close(*gradients, rtol=1e-2, atol=1e-3)
