"""graph.pbtxt, which tells OpenVINO Model Server how to load the folder.

Without it the server takes a GPU if it finds one, insists on paged attention, and gives an NPU its own properties.
"""

import json
from collections.abc import Mapping
from pathlib import Path

from ggmlc.artifact.manifest import SERVER_GRAPH
from ggmlc.ir.program import Task

_HEADING = "# For OpenVINO Model Server. You may edit this file: ggmlc does not read it.\n"
_GRAPH = """\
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
_POOLED_GRAPH = """\
input_stream: "REQUEST_PAYLOAD:input"
output_stream: "RESPONSE_PAYLOAD:output"
node {
  name: "%(kind)sExecutor"
  calculator: "%(kind)sCalculatorOV"
  input_side_packet: "%(tag)s_NODE_RESOURCES:%(packet)s_servable"
  input_stream: "REQUEST_PAYLOAD:input"
  output_stream: "RESPONSE_PAYLOAD:output"
  node_options {
    [type.googleapis.com/mediapipe.%(kind)sCalculatorOVOptions] {
      models_path: "./"
      target_device: "%(device)s"%(more)s
    }
  }
}
"""


def save_server_graph(folder: Path, device: str, paged: bool, properties: Mapping[str, str | int], sees: bool) -> None:
    settings = {
        "device": device,
        "pipeline": "VLM" if sees else "LM_CB" if paged else "LM",
        "paged": json.dumps(paged),
        "properties": json.dumps({"DEVICE_PROPERTIES": {device: properties}} if sees else properties),
    }
    _save(folder, _GRAPH % settings)


def save_pooled_server_graph(folder: Path, device: str, task: Task) -> None:
    kind, more = ("Embeddings", "\n      normalize_embeddings: true") if task is Task.EMBED else ("Rerank", "")
    names = {"kind": kind, "tag": kind.upper(), "packet": kind.lower()}
    _save(folder, _POOLED_GRAPH % {**names, "device": device, "more": more})


def _save(folder: Path, graph: str) -> None:
    (folder / SERVER_GRAPH).unlink(missing_ok=True)
    (folder / SERVER_GRAPH).write_bytes((_HEADING + graph).encode())
