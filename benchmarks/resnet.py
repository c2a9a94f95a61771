"""The baseline: a ResNet-18 pretrained on ImageNet, fine-tuned at 128 pixels. Needs huggingface_hub."""

from collections import OrderedDict

import numpy as np
import safetensors.torch
import torch
from PIL import Image, ImageOps
from torch import nn

from so2net_training.datasets.augment import augment_batch
from so2net_training.recipe import Augmentation, Schedule
from so2net_training.trainer.loop import optimize_network
from support.pages import estimate_background_color

INPUT_SIZE = 128
WEIGHTS = "timm/resnet18.a1_in1k"
IMAGENET_MEAN, IMAGENET_STD = torch.tensor([[0.485, 0.456, 0.406], [0.229, 0.224, 0.225]])[..., None, None]


def create_conv_bn(inputs, outputs, size, stride=1):
    return nn.Conv2d(inputs, outputs, size, stride, size // 2, bias=False), nn.BatchNorm2d(outputs)


class Block(nn.Module):
    """The attribute names match the keys of the published weights."""

    def __init__(self, inputs, outputs):
        super().__init__()
        stride = outputs // inputs
        self.conv1, self.bn1 = create_conv_bn(inputs, outputs, 3, stride)
        self.conv2, self.bn2 = create_conv_bn(outputs, outputs, 3)
        self.downsample = nn.Sequential(*(create_conv_bn(inputs, outputs, 1, stride) if stride > 1 else ()))

    def forward(self, features):
        return (self.bn2(self.conv2(self.bn1(self.conv1(features)).relu())) + self.downsample(features)).relu()


def create_resnet(class_count=10):
    layers = OrderedDict(zip(["conv1", "bn1"], create_conv_bn(3, 64, 7, 2), strict=True))
    layers |= {"relu": nn.ReLU(), "pool": nn.MaxPool2d(3, 2, 1)}
    for index, width in enumerate([64, 128, 256, 512], 1):
        layers[f"layer{index}"] = nn.Sequential(Block(max(width // 2, 64), width), Block(width, width))
    layers |= {"mean": nn.AdaptiveAvgPool2d(1), "flat": nn.Flatten(), "fc": nn.Linear(512, class_count)}
    return nn.Sequential(layers)


def to_tensor(images):
    """Return uint8 [n, 3, INPUT_SIZE, INPUT_SIZE]: each image resized to fit, and padded with its background color."""

    def pad_image(image):
        return np.asarray(ImageOps.pad(image, (INPUT_SIZE, INPUT_SIZE), color=estimate_background_color(image)))

    return torch.from_numpy(np.stack([pad_image(image.convert("RGB")) for image in images])).permute(0, 3, 1, 2)


def fine_tune_resnet(files, labels):
    """Train with random rotations and flips. Return a function from images to labels."""
    from huggingface_hub import hf_hub_download

    torch.manual_seed(0)
    class_names, targets = np.unique(labels, return_inverse=True)
    inputs, targets = to_tensor(Image.open(file) for file in files), torch.from_numpy(targets)
    network = create_resnet(len(class_names)).to(memory_format=torch.channels_last)
    weights = safetensors.torch.load_file(hf_hub_download(WEIGHTS, "model.safetensors"))
    network.load_state_dict(weights | network.fc.state_dict(prefix="fc."))
    augmentation = Augmentation(mirror=True, untouched=0, interpolations=["bilinear"])

    def compute_logits(batch):
        has_bfloat16 = torch.cpu.get_capabilities().get("avx512_bf16", False)
        with torch.autocast("cpu", torch.bfloat16, enabled=has_bfloat16):
            standardized = (batch - IMAGENET_MEAN) / IMAGENET_STD
            return network(standardized.contiguous(memory_format=torch.channels_last)).float()

    def compute_loss(indices):
        batch = augment_batch(inputs[indices] / 255, augmentation, "border").images
        return torch.nn.functional.cross_entropy(compute_logits(batch), targets[indices])

    schedule = Schedule(steps=400, batch=32, learning_rate=2e-3, weight_decay=0.05)
    optimize_network(network, compute_loss, len(inputs), schedule, "ResNet-18")

    @torch.no_grad()
    def predict_labels(images):
        logits = torch.cat([compute_logits(batch / 255) for batch in to_tensor(images).split(64)])
        return class_names[logits.argmax(dim=1)]

    return predict_labels
