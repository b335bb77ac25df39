"""graph.pbtxt, which tells OpenVINO Model Server how to load the folder.

Without it the server takes a GPU if it finds one, insists on paged attention, and gives an NPU its own properties.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from ggmlc.artifact.manifest import SERVER_GRAPH

_GRAPH = """\
# For OpenVINO Model Server. You may edit this file: ggmlc does not read it.
input_stream: "HTTP_REQUEST_PAYLOAD:input"
output_stream: "HTTP_RESPONSE_PAYLOAD:output"
node {
  name: "LLMExecutor"
  calculator: "HttpLLMCalculator"
  input_side_packet: "LLM_NODE_RESOURCES:llm"
  input_stream: ["LOOPBACK:loopback", "HTTP_REQUEST_PAYLOAD:input"]
  output_stream: ["LOOPBACK:loopback", "HTTP_RESPONSE_PAYLOAD:output"]
  input_stream_info { tag_index: "LOOPBACK:0" back_edge: true }
  input_stream_handler {
    input_stream_handler: "SyncSetInputStreamHandler"
    options { [mediapipe.SyncSetInputStreamHandlerOptions.ext] { sync_set { tag_index: "LOOPBACK:0" } } }
  }
  node_options {
    [type.googleapis.com/mediapipe.LLMCalculatorOptions] {
      models_path: "./"
      device: "%(device)s"
      pipeline_type: %(pipeline)s
      enable_prefix_caching: %(paged)s
      plugin_config: '%(properties)s'
    }
  }
}
"""


def save_server_graph(folder: Path, device: str, paged: bool, properties: Mapping[str, str | int] = {}) -> None:
    settings = {
        "device": device,
        "pipeline": "LM_CB" if paged else "LM",
        "paged": json.dumps(paged),
        "properties": json.dumps(properties),
    }
    (folder / SERVER_GRAPH).unlink(missing_ok=True)
    (folder / SERVER_GRAPH).write_bytes((_GRAPH % settings).encode())
