"""The parameter lists of real models, and of awkward ones. `scale` repeats or widens them."""


def _linear(inputs, outputs, bias=True):
    return [(outputs, inputs)] + [(outputs,)] * bias


def transformer_block(width):
    norm = [(width,)] * 2
    attention = _linear(width, 3 * width) + _linear(width, width)
    return norm + attention + norm + _linear(width, 4 * width) + _linear(4 * width, width)


def mlp(scale=1):
    return (_linear(64, 128) + _linear(128, 64) + _linear(64, 10)) * scale


def lora(scale=1):
    """Rank-8 adapters on the seven projections of 32 layers, 1,024 wide."""
    return [(8, 1024), (1024, 8)] * 224 * scale


def resnet50(scale=1):
    def convolution(inputs, outputs, size):
        return [(outputs, inputs, size, size), (outputs,), (outputs,)]

    shapes, inputs = convolution(3, 64, 7), 64
    for width, blocks in [(64, 3), (128, 4), (256, 6), (512, 3)]:
        shapes += convolution(inputs, 4 * width, 1)
        for _ in range(blocks):
            shapes += convolution(inputs, width, 1) + convolution(width, width, 3)
            shapes += convolution(width, inputs := 4 * width, 1)
    return (shapes + _linear(2048, 1000)) * scale


def gpt2(scale=1):
    return [(50257, 768), (1024, 768), *transformer_block(768) * 12, (768,), (768,)] * scale


def vit_small(scale=1):
    stem = [(384, 3, 16, 16), (384,), (1, 1, 384), (1, 197, 384)]
    return (stem + transformer_block(384) * 12 + [(384,)] * 2 + _linear(384, 1000)) * scale


def t5_small(scale=1):
    attention, feed = [(512, 512)] * 4 + [(512,)], [(2048, 512), (512, 2048), (512,)]
    layers = (attention + feed) * 6 + (attention * 2 + feed) * 6
    return [(32128, 512), (32, 8), (32, 8), (512,), (512,), *layers] * scale


def tiny(scale=1):
    return [(1 + n % 61,) for n in range(10_000 * scale)]


def huge(scale=1):
    return [(40_000_003 * scale,)]
