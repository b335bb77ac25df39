"""Intel's NPU: a stateful OpenVINO model, the properties that make it static, and the blob that is built from both."""
