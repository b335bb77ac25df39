"""Each contender as a whole process: `python benchmarks/contenders.py NAME ARGUMENT...`.

Each imports only what it needs. Those that generate end by printing tokens a second for prefill and for decoding.
"""

import sys
import time

sys.modules["openvino.tools.ovc"] = None  # spares the peers OpenVINO's usage event, and the time that it takes
NEW_TOKENS = 16


def frontend(model, output):
    import openvino

    reader = openvino.frontend.FrontEndManager().load_by_framework("gguf")
    openvino.save_model(reader.convert(reader.load(model)), f"{output}.xml", compress_to_fp16=False)


def genai_first_token(model):
    import openvino_genai

    openvino_genai.LLMPipeline(model, "CPU").generate("Hello", max_new_tokens=1)


def _genai_rates(model):
    import numpy
    import openvino
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(model, "CPU")

    def rates(prompt):
        ids = openvino.Tensor(numpy.array([prompt]))
        metrics = pipeline.generate(ids, max_new_tokens=NEW_TOKENS, ignore_eos=True).perf_metrics
        return 1000 * len(prompt) / metrics.get_ttft().mean, 1000 / metrics.get_tpot().mean

    return rates


def _llama_cpp_rates(model, length):
    import os

    from llama_cpp import Llama

    threads = os.cpu_count()
    llama = Llama(model, n_ctx=length + 128, n_threads=threads, n_threads_batch=threads, flash_attn=True, verbose=False)

    def rates(prompt):
        llama.reset()
        start = time.perf_counter()
        llama.eval(prompt)
        middle = time.perf_counter()
        for token in prompt[:NEW_TOKENS]:
            llama.eval([token])
        return len(prompt) / (middle - start), NEW_TOKENS / (time.perf_counter() - middle)

    return rates


def generation(length, rounds, *models):
    """Prints both rates of each `genai=PATH` or `llama.cpp=PATH`. They take turns, as a machine's speed drifts."""
    import random
    import statistics

    rng, length = random.Random(0), int(length)
    named = (model.split("=", 1) for model in models)
    engines = [_genai_rates(path) if name == "genai" else _llama_cpp_rates(path, length) for name, path in named]
    turns = {engine: [] for engine in engines}
    for count in [NEW_TOKENS] + [length] * int(rounds):
        prompt = rng.choices(range(300, 40_000), k=count)  # a new one, which no prefix cache can serve
        for engine in rng.sample(engines, len(engines)):
            turns[engine].append(engine(prompt))
    print(*(statistics.median(rates) for _, *timed in turns.values() for rates in zip(*timed, strict=True)))


def genai_text(folder, prompt, count):
    import openvino_genai

    pipeline = openvino_genai.LLMPipeline(folder, "CPU")
    pipeline.generate("Hi", max_new_tokens=4)
    print(0, 1000 / pipeline.generate([prompt], max_new_tokens=int(count)).perf_metrics.get_tpot().mean)


def ggmlc_text(folder, prompt, count, guesser=None):
    """What `ggmlc run` does, printing included."""
    import ggmlc
    from ggmlc.terminal.chat import show

    model = ggmlc.load(folder, **{None: {}, "lookup": {"prompt_lookup": True}}.get(guesser, {"draft": guesser}))
    str(model.generate("Hi", max_tokens=4))
    generation = model.generate(prompt, max_tokens=int(count))
    show(generation, int(count))
    print(0, generation.tokens_per_second)


def ggmlc_answers(folder, way):
    """Whole requests, from sending to the last token. The client reads each event, and does no more with it."""
    import json
    import subprocess
    from http.client import HTTPConnection
    from pathlib import Path

    import ggmlc

    def generate(messages):
        answer = model.generate(messages, max_tokens=128)
        return str(answer) and len(answer.tokens)

    def serve(messages):
        body = {"model": Path(folder).name, "messages": messages, "max_tokens": 128, "stream": True}
        client.request("POST", "/v1/chat/completions", json.dumps(body | {"stream_options": {"include_usage": True}}))
        events = [json.loads(line[6:]) for line in client.getresponse() if line.startswith(b"data: {")]
        return events[-1]["usage"]["completion_tokens"]

    def print_rate(ask):
        chats = [
            [{"role": "user", "content": f"Write an essay on {topic}."}] for topic in ("tea", "ice", "maps", "bees")
        ]
        ask(chats.pop())
        start = time.perf_counter()
        print(0, sum(map(ask, chats)) / (time.perf_counter() - start))

    if way == "generate":
        model = ggmlc.load(folder)
        return print_rate(generate)
    with subprocess.Popen(
        [sys.executable, "-m", "ggmlc", "serve", folder, "--port", "0"], stdout=subprocess.PIPE
    ) as server:
        try:
            client = HTTPConnection(server.stdout.readline().decode().split("/")[-2])
            return print_rate(serve)
        finally:
            server.terminate()


def _texts(words):
    """About 8,000 words of a manual, in texts of half to one and a half times this many."""
    import pydoc_data.topics
    import random

    rng, pool = random.Random(0), " ".join(pydoc_data.topics.topics.values()).split()
    pool = [word for word in pool if word.isalpha()]
    starts = range(0, 8000, int(words))
    return [" ".join(pool[start : start + round(int(words) * rng.uniform(0.5, 1.5))]) for start in starts]


def _print_rate(embed, words):
    texts = _texts(words)
    embed(texts[:4])
    start = time.perf_counter()
    embed(texts)
    print(0, len(texts) / (time.perf_counter() - start))


def ggmlc_embed(folder, words):
    import ggmlc

    _print_rate(ggmlc.load(folder).embed, words)


def llama_cpp_embed(model, words):
    """Many texts in a batch, as its own example embeds them."""
    import os

    import llama_cpp

    model = llama_cpp.llama_model_load_from_file(model.encode(), llama_cpp.llama_model_default_params())
    settings, vocabulary = llama_cpp.llama_context_default_params(), llama_cpp.llama_model_get_vocab(model)
    settings.n_ctx = settings.n_batch = settings.n_ubatch = size = 512
    settings.n_threads = settings.n_threads_batch = os.cpu_count()
    settings.embeddings, settings.kv_unified, settings.n_seq_max = True, True, 64
    session, batch = llama_cpp.llama_init_from_model(model, settings), llama_cpp.llama_batch_init(size, 0, 1)
    ids = (llama_cpp.llama_token * size)()

    def flush():
        assert llama_cpp.llama_encode(session, batch) == 0 and llama_cpp.llama_get_embeddings_seq(session, 0)
        batch.n_tokens = 0

    def embed(texts):
        text = 0
        for data in map(str.encode, texts):
            count = llama_cpp.llama_tokenize(vocabulary, data, len(data), ids, size, True, True)
            if batch.n_tokens + count > size or text == settings.n_seq_max:
                flush()
                text = 0
            for position, i in enumerate(range(batch.n_tokens, batch.n_tokens + count)):
                batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.logits[i] = ids[position], position, 1, True
                batch.seq_id[i][0] = text
            batch.n_tokens, text = batch.n_tokens + count, text + 1
        flush()

    _print_rate(embed, words)


def load(folder, cache=None):
    """Prints the seconds that GenAI takes to load a folder and give a token."""
    import openvino_genai

    start = time.perf_counter()
    properties = {"CACHE_DIR": cache, "CACHE_MODE": "OPTIMIZE_SIZE"} if cache else {}
    openvino_genai.LLMPipeline(folder, "CPU", **properties).generate("Hello", max_new_tokens=1)
    print(time.perf_counter() - start)


def tokenizer(model, output):
    from pathlib import Path

    from ggmlc.frontends.gguf.model_file import open_model
    from ggmlc.frontends.gguf.vocabulary import read_vocabulary
    from ggmlc.tokenizer.saving import save_tokenizer

    Path(output).mkdir()
    save_tokenizer(read_vocabulary(open_model(Path(model)).metadata), Path(output))


def qnn_sources(model, output):
    """`compile` up to where Qualcomm's compiler starts. Its inputs are kept."""
    from pathlib import Path

    import ggmlc
    from ggmlc.targets.onnx import files
    from ggmlc.targets.qnn import target

    def save(graphs, parts, soc, shared, folder, progress):
        for index, part in enumerate(parts):
            (sources := Path(f"{output}.{index}")).mkdir()
            files.save(part, sources, progress)

    target.build = save
    ggmlc.compile(model, "qnn", output, soc="X Elite")


def optimum_export(shape, group, output):
    """Random weights of a llama's shape, exported as Intel's guide for the NPU says."""
    import json
    import os
    import tempfile

    del sys.modules["openvino.tools.ovc"]  # the peer needs it
    os.environ["CI"] = "true"  # under which it sends no usage event

    import torch
    from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig
    from transformers import AutoModelForCausalLM, LlamaConfig

    names = "hidden_size num_hidden_layers num_attention_heads num_key_value_heads intermediate_size"
    sizes = zip([*names.split(), "tie_word_embeddings", "vocab_size"], json.loads(shape), strict=True)
    config = LlamaConfig(**dict(sizes), max_position_embeddings=8192)
    weights = OVWeightQuantizationConfig(bits=4, sym=True, ratio=1.0, group_size=int(group))
    with tempfile.TemporaryDirectory() as checkpoint:
        AutoModelForCausalLM.from_config(config, dtype=torch.float16).save_pretrained(checkpoint)
        exported = OVModelForCausalLM.from_pretrained(
            checkpoint, export=True, compile=False, quantization_config=weights
        )
        exported.save_pretrained(output)


def optimum_quantise(name, group, method, texts, output):
    """A published model as symmetric int4. `method` is "plain", "awq" with scale estimation, or that with "gptq"."""
    import os
    import tomllib

    del sys.modules["openvino.tools.ovc"]
    os.environ["CI"] = "true"

    from optimum.intel import OVModelForCausalLM, OVWeightQuantizationConfig

    settings = {}
    if method != "plain":
        with open(texts, "rb") as file:  # noqa: PTH123
            documents = tomllib.load(file)
        dataset = [*documents["texts"], *map("\n\n".join, documents["chats"])]
        settings = {"dataset": dataset, "num_samples": len(dataset), "tokenizer": name, "gptq": method == "gptq"}
        settings |= {"quant_method": "awq", "scale_estimation": True}
    weights = OVWeightQuantizationConfig(bits=4, sym=True, ratio=1.0, group_size=int(group), **settings)
    exported = OVModelForCausalLM.from_pretrained(name, export=True, compile=False, quantization_config=weights)
    exported.save_pretrained(output)


def npu_blob(folder, platform, output):
    """The pipeline's defaults, with the compressed weights and the tiles that ggmlc gives its own blobs."""
    from pathlib import Path

    from ggmlc.targets.npu import machine, pipeline

    lengths = {"NPUW_LLM_MAX_PROMPT_LEN": "1024", "NPUW_LLM_MIN_RESPONSE_LEN": "128"}
    properties = {"NPU_USE_NPUW": "YES", "NPUW_LLM": "YES", **lengths, **pipeline.COMPRESSED_WEIGHTS}
    machine.survey().build(Path(folder, "openvino_model.xml"), properties, platform, Path(output))


def bare_typer(*arguments):
    import typer

    app = typer.Typer(rich_markup_mode=None)
    app.command()(lambda: None)
    app(list(arguments))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
