"""How a program reads pictures: the names of its further graphs, and what the host must know to feed them.

The names and the inputs are those of OpenVINO GenAI's `VLMPipeline`.
"""

from typing import Annotated, Literal

from msgspec import Meta, Struct

LANGUAGE, TEXT_EMBEDDINGS = "language_model", "text_embeddings_model"  # the two halves of the graph that reads text
TOWER, MERGER, PATCH_POSITIONS = (f"vision_embeddings{part}_model" for part in ("", "_merger", "_pos"))

VECTORS, TOKEN_TYPES = "inputs_embeds", "token_type_ids"
PIXELS, PATCH_PLACES = "pixel_values", "image_position_ids"
PATCHES, ANGLES, TABLE_ROWS = "hidden_states", "rotary_pos_emb", "input"
PATCH_MASK, WINDOW_MASK, WINDOW_ORDER = "attention_mask", "window_attention_mask", "window_index"
FEATURES = "last_hidden_state"

_Small = Annotated[int, Meta(ge=0, le=4096)]
_Positive = Annotated[int, Meta(ge=1, le=4096)]
_Colour = tuple[float, float, float]

ROWS_WITH_INDEX = 4  # of positions: the token's index in the text, then its time, row and column


class Vision(Struct, frozen=True, kw_only=True):
    projector: str  # its type in the file
    interface: str  # GenAI's `model_type`
    patch: _Positive  # pixels along a side
    merge: _Positive  # patches along the side of a token
    mean: _Colour
    deviation: _Colour
    least_tokens: _Positive  # of a picture
    most_tokens: _Positive
    marker: str  # the token that stands in a prompt for each token of a picture
    before: str  # the text around those
    after: str
    side: _Small = 0  # in pixels, for a tower that takes only squares of one size
    crops: bool = False  # it takes the middle of a picture, instead of stretching it
    bilinear: bool = False  # its filter for stretching, instead of Lanczos
    two_way: bool = False  # a picture's tokens all attend to one another
    window: _Small = 0  # tokens along the side of a window of the tower's attention
    table_side: _Small = 0  # of the tower's square table of positions, which the host interpolates
    angles: _Small = 0  # the rotary angles that the host gives for each patch
    position_rows: Literal[0, 3, 4] = 0  # 0 for plain positions
