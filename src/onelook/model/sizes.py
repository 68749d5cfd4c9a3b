"""The sizes at which the model will call its ops."""

from onelook.checkpoint import Config
from onelook.ops.check import Sizes


def op_sizes(config: Config) -> Sizes:
    text, vision = config.text, config.vision
    sizes = Sizes(
        hidden=text.hidden_size,
        mlp=text.intermediate_size,
        heads=text.num_attention_heads,
        key_heads=text.num_key_value_heads,
        head_size=text.head_dim,
        rotary_pairs=text.rotary_dim // 2,
        delta_heads=text.linear_num_value_heads,
        delta_key_heads=text.linear_num_key_heads,
        delta_key_size=text.linear_key_head_dim,
        delta_value_size=text.linear_value_head_dim,
        taps=text.linear_conv_kernel_dim,
    )
    if vision is None:
        return sizes
    return sizes._replace(
        vision_heads=vision.num_heads,
        vision_head_size=vision.hidden_size // vision.num_heads,
        vision_mlp=vision.intermediate_size,
    )
