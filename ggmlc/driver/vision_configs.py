"""The settings by which GenAI's `VLMPipeline` sizes a picture and feeds the towers."""

from ggmlc.ir.vision import Vision


def model_settings(vision: Vision) -> dict[str, object]:
    """For config.json."""
    tower = {
        "patch_size": vision.patch,
        "window_size": vision.window * vision.merge * vision.patch,
        "num_position_embeddings": vision.table_side**2,
    }
    text = {"use_bidirectional_attention": "vision" if vision.two_way else None}
    return {"model_type": vision.interface, "vision_config": tower, "text_config": text}


def preprocessor_settings(vision: Vision) -> dict[str, object]:
    common = {"image_mean": vision.mean, "image_std": vision.deviation, "patch_size": vision.patch}
    if vision.side:
        square = {"height": vision.side, "width": vision.side}
        return common | {"size": square | {"shortest_edge": vision.side}, "crop_size": square}
    if not vision.position_rows:
        return common | {"max_soft_tokens": vision.most_tokens, "pooling_kernel_size": vision.merge}
    cell = (vision.patch * vision.merge) ** 2
    bounds = {"min_pixels": vision.least_tokens * cell, "max_pixels": vision.most_tokens * cell}
    return common | bounds | {"merge_size": vision.merge, "temporal_patch_size": 2}
