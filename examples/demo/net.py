"""A small segmenter of obstacle, water and sky, with the parallel branches of its training form."""

from torch import nn
from torch.nn import functional


def conv_bn(inputs, outputs, kernel, stride=1):
    conv = nn.Conv2d(inputs, outputs, kernel, stride, kernel // 2, bias=False)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs))


class RepBlock(nn.Module):
    """As in RepVGG. Export folds the branches into one convolution."""

    def __init__(self, inputs, outputs, stride=1):
        super().__init__()
        self.branches = nn.ModuleList(conv_bn(inputs, outputs, k, stride) for k in (3, 1))
        if inputs == outputs and stride == 1:
            self.branches.append(nn.BatchNorm2d(outputs))

    def forward(self, x):
        return sum(branch(x) for branch in self.branches).relu()


class Segmenter(nn.Module):
    def __init__(self):
        super().__init__()
        self.fine = nn.Sequential(RepBlock(3, 16, 2), RepBlock(16, 24, 2), RepBlock(24, 24))
        self.coarse = nn.Sequential(
            RepBlock(24, 32, 2), RepBlock(32, 32, 2), *(RepBlock(32, 32) for _ in range(3))
        )
        self.lateral = conv_bn(32, 24, 1)
        self.head = nn.Sequential(RepBlock(24, 24), nn.Conv2d(24, 3, 1))

    def forward(self, image):
        fine = self.fine(image)
        context = self.lateral(self.coarse(fine))
        return self.head(fine + functional.interpolate(context, fine.shape[2:], mode="bilinear"))
