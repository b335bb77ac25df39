"""The only place that imports huggingface_hub, which is slow to load."""

import huggingface_hub as hub
from huggingface_hub import constants

__all__ = ["hub"]

# Its HTTP client fails on a timeout of over 24 days, which some environments set in order to have none.
_DAY = 24 * 60 * 60
constants.HF_HUB_ETAG_TIMEOUT = min(constants.HF_HUB_ETAG_TIMEOUT, _DAY)
constants.HF_HUB_DOWNLOAD_TIMEOUT = min(constants.HF_HUB_DOWNLOAD_TIMEOUT, _DAY)
