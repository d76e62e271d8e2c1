"""Model sizes, to put first among the bases of a transformer. `paxml-exps show` counts them."""


class Size1B:
    NUM_LAYERS = 13
    MODEL_DIMS = 2560
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size2B:
    NUM_LAYERS = 18
    MODEL_DIMS = 3072
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size9B:
    NUM_LAYERS = 48
    MODEL_DIMS = 4096
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size16B:
    NUM_LAYERS = 36
    MODEL_DIMS = 6144
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size32B:
    NUM_LAYERS = 40
    MODEL_DIMS = 8192
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size64B:
    NUM_LAYERS = 51
    MODEL_DIMS = 10240
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size128B:
    NUM_LAYERS = 71
    MODEL_DIMS = 12288
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size175B:
    NUM_LAYERS = 96
    MODEL_DIMS = 12288
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size256B:
    NUM_LAYERS = 80
    MODEL_DIMS = 16384
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size512B:
    NUM_LAYERS = 102
    MODEL_DIMS = 20480
    HIDDEN_DIMS = MODEL_DIMS * 4


class Size1024B:
    NUM_LAYERS = 142
    MODEL_DIMS = 24576
    HIDDEN_DIMS = MODEL_DIMS * 4
