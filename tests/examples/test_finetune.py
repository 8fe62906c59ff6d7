import torch

from tests.samples import write_images


def test_the_body_learns_only_after_the_frozen_epoch(fit):
    backbone = ["--model.net.name", "test_resnet.r160_in1k", "--model.net.pretrained", False]  # no download
    data = ["--data.path", write_images("colours"), "--data.size", 32, "--data.batch_size", 4]
    assert fit(*backbone, *data, config="finetune", epochs=3).status == 0
    weights = torch.load("run/checkpoints/last.ckpt")["state_dict"]
    assert weights["net.body.bn1.num_batches_tracked"] == 2 * 4
