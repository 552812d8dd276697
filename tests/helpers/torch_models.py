"""Small PyTorch models, written as users write them, for other tools to export."""

from tests.helpers.support import require

torch = require("torch")
nn, F = torch.nn, torch.nn.functional


def block(inputs, outputs, kernel=3, activation=nn.ReLU, **options):
    conv = nn.Conv2d(inputs, outputs, kernel, padding=kernel // 2, bias=False, **options)
    return nn.Sequential(conv, nn.BatchNorm2d(outputs), activation())


class UNet(nn.Module):
    shape = (3, 16, 24)

    def __init__(self):
        super().__init__()
        self.top, self.middle, self.bottom = block(3, 4), block(4, 8), block(8, 8, activation=nn.LeakyReLU)
        self.mix, self.up = block(16, 8), nn.ConvTranspose2d(8, 4, 3, 2, 1, output_padding=1)
        self.head = nn.Conv2d(8, 2, 1)

    def forward(self, x):
        top = self.top(x)
        middle = self.middle(F.max_pool2d(top, 2))
        bottom = F.interpolate(self.bottom(F.avg_pool2d(middle, 2)), scale_factor=2, mode="bilinear")
        return self.head(torch.cat([self.up(self.mix(torch.cat([bottom, middle], 1))), top], 1))


class Classifier(nn.Module):
    """Depthwise and residual, with squeeze and excitation."""

    shape = (3, 13, 13)

    def __init__(self):
        super().__init__()
        self.stem = block(3, 8, activation=nn.Hardswish, stride=2)
        self.body = nn.Sequential(block(8, 16, 1, nn.ReLU6), block(16, 16, 5, nn.SiLU, groups=16), block(16, 8, 1))
        self.gate = nn.Sequential(nn.AdaptiveAvgPool2d(1), nn.Conv2d(8, 8, 1), nn.Hardsigmoid())
        self.head = nn.Sequential(nn.Dropout(0.2), nn.Linear(8, 4))

    def forward(self, x):
        x = self.stem(x)
        x = F.adaptive_avg_pool2d(x + self.body(x) * self.gate(x), 1)
        return self.head(x.view(x.size(0), -1))


class Assorted(nn.Module):
    shape = (4, 9, 8)

    def __init__(self):
        super().__init__()
        self.images = nn.Sequential(
            *(nn.BatchNorm2d(4), nn.ConvTranspose2d(4, 8, 2, groups=2), nn.PReLU(8), nn.GroupNorm(2, 8), nn.GELU()),
            *(nn.PixelShuffle(2), nn.ZeroPad2d((1, 0, 2, 1)), nn.MaxPool2d(3, 2, ceil_mode=True), nn.ELU()),
            *(nn.ReflectionPad2d(1), nn.Upsample(scale_factor=2), nn.InstanceNorm2d(2, affine=True), nn.Tanh()),
        )
        self.signals = nn.Sequential(nn.Conv1d(2, 4, 5, 4), nn.AvgPool1d(8), nn.ConvTranspose1d(4, 4, 3, 2), nn.Mish())
        self.last = nn.Sequential(nn.Linear(6, 5), nn.LayerNorm(5))

    def forward(self, x):
        x = self.signals(self.images(x)[:, :, 1:-2].flatten(2))
        a, b = x.chunk(2, 1)
        x = self.last((a * 0.5 - torch.sigmoid(b))[:, :, :6]).transpose(1, 2)
        return F.softmax(x.mean(2), 1)


def trained_looking(kind):
    """In inference mode, with weights and statistics that are not zeros and ones."""
    torch.manual_seed(0)
    model = kind()
    with torch.no_grad():
        for value in model.state_dict().values():
            if value.ndim == 1:
                value += torch.rand_like(value) * 0.4 - 0.2
    return model.eval()
