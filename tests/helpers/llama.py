"""llama.cpp as the judge of logits, through llama-cpp-python. Run this module to record the tiny models' anew."""

import ctypes
import os
import tempfile
from contextlib import contextmanager
from pathlib import Path

import llama_cpp
import numpy as np

from tests.helpers import cases, encoders, projectors


@llama_cpp.llama_log_callback
def _errors_only(level, text, _):
    if level == 4:
        os.write(2, text)


llama_cpp.llama_log_set(_errors_only, ctypes.c_void_p(0))


def quantize(source, destination, kind):
    """`kind` is a name such as Q4_K_M, or F32 to expand a file."""
    parameters = llama_cpp.llama_model_quantize_default_params()
    parameters.ftype = getattr(llama_cpp, "LLAMA_FTYPE_ALL_F32" if kind == "F32" else f"LLAMA_FTYPE_MOSTLY_{kind}")
    parameters.allow_requantize = True
    assert llama_cpp.llama_model_quantize(os.fsencode(source), os.fsencode(destination), ctypes.byref(parameters)) == 0
    return destination


@contextmanager
def loaded(path, context, **settings):
    """A model and a context in float32 throughout. The file is expanded: quantised kernels round activations."""
    with tempfile.TemporaryDirectory() as folder:
        expanded = quantize(path, Path(folder) / "f32.gguf", "F32")
        model = llama_cpp.llama_model_load_from_file(os.fsencode(expanded), llama_cpp.llama_model_default_params())
        assert model, f"llama.cpp refuses {path}"
        parameters = llama_cpp.llama_context_default_params()
        parameters.n_ctx = context
        parameters.n_threads = parameters.n_threads_batch = 1
        parameters.type_k = parameters.type_v = llama_cpp.GGML_TYPE_F32
        parameters.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        for name, value in settings.items():
            setattr(parameters, name, value)
        session = llama_cpp.llama_init_from_model(model, parameters)
        try:
            yield model, session
        finally:
            llama_cpp.llama_free(session)
            llama_cpp.llama_model_free(model)


def decode(session, tokens, start=0):
    batch = llama_cpp.llama_batch_init(len(tokens), 0, 1)
    batch.n_tokens = len(tokens)
    for i, token in enumerate(tokens):
        batch.token[i], batch.pos[i], batch.n_seq_id[i], batch.seq_id[i][0], batch.logits[i] = (
            token,
            start + i,
            1,
            0,
            True,
        )
    assert llama_cpp.llama_decode(session, batch) == 0
    llama_cpp.llama_batch_free(batch)


def logits(path, tokens, lora=None, context=4096):
    with loaded(path, context, n_batch=max(len(tokens), 64)) as (model, session):
        if lora:
            adapters = (llama_cpp.llama_adapter_lora_p_ctypes * 1)(
                llama_cpp.llama_adapter_lora_init(model, os.fsencode(lora))
            )
            assert llama_cpp.llama_set_adapters_lora(session, adapters, 1, (ctypes.c_float * 1)(1.0)) == 0
        decode(session, tokens)
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        return np.ctypeslib.as_array(llama_cpp.llama_get_logits(session), (len(tokens), size)).copy()


def pooled(path, sequences, ranks=False):
    """Each sequence's vector, not normalised, or its score as llama.cpp's server gives it."""
    settings = {"embeddings": True, "n_batch": 512, "n_ubatch": 512}
    settings |= {"pooling_type": llama_cpp.LLAMA_POOLING_TYPE_RANK} if ranks else {}
    with loaded(path, 512, **settings) as (model, session):
        results, width = [], 1 if ranks else llama_cpp.llama_model_n_embd(model)
        for tokens in sequences:
            if memory := llama_cpp.llama_get_memory(session):
                llama_cpp.llama_memory_clear(memory, True)
            decode(session, tokens)
            results.append(llama_cpp.llama_get_embeddings_seq(session, 0)[:width])
    return np.array(results, np.float32)


def seen(path, mmproj, parts):
    """For a list of token lists and pictures: the last picture's vectors, and the logits of the last tokens."""
    from llama_cpp import mtmd_cpp as mtmd  # .ci/run builds llama.cpp without it

    mtmd.mtmd_helper_log_set(_errors_only, ctypes.c_void_p(0))
    with loaded(path, 2048, n_batch=2048, n_ubatch=2048) as (model, session):
        settings, position = mtmd.mtmd_context_params_default(), llama_cpp.llama_pos(0)
        settings.use_gpu, settings.warmup, settings.n_threads = False, False, 1
        settings.flash_attn_type = llama_cpp.LLAMA_FLASH_ATTN_TYPE_DISABLED
        tower = mtmd.mtmd_init_from_file(os.fsencode(mmproj), model, settings)
        assert tower, f"llama.cpp refuses {mmproj}"
        for part in parts:
            if isinstance(part, list):
                decode(session, part, position.value)
                position.value += len(part)
                continue
            pixels, marker = part.tobytes(), mtmd.mtmd_default_marker()
            bitmap = mtmd.mtmd_bitmap_init(*part.size, (ctypes.c_uint8 * len(pixels)).from_buffer_copy(pixels))
            chunks, text = mtmd.mtmd_input_chunks_init(), mtmd.mtmd_input_text(marker, len(marker), False, True)
            assert (
                mtmd.mtmd_tokenize(tower, chunks, ctypes.pointer(text), (mtmd.mtmd_bitmap_p_ctypes * 1)(bitmap), 1) == 0
            )
            listed = (mtmd.mtmd_input_chunks_get(chunks, i) for i in range(mtmd.mtmd_input_chunks_size(chunks)))
            *_, chunk = filter(mtmd.mtmd_input_chunk_get_type, listed)  # after any tiles comes the whole picture
            arguments = position.value, 0, 2048, False, ctypes.pointer(position)
            assert mtmd.mtmd_helper_eval_chunk_single(tower, session, chunk, *arguments) == 0
            shape = mtmd.mtmd_input_chunk_get_n_tokens(chunk), llama_cpp.llama_model_n_embd_inp(model)
            vectors = np.ctypeslib.as_array(mtmd.mtmd_get_output_embd(tower), shape).copy()
        mtmd.mtmd_free(tower)
        size = llama_cpp.llama_vocab_n_tokens(llama_cpp.llama_model_get_vocab(model))
        return vectors, np.ctypeslib.as_array(llama_cpp.llama_get_logits(session), (len(parts[-1]), size)).copy()


def case_seen(name):
    with tempfile.TemporaryDirectory() as folder:
        vectors, logits = seen(*projectors.CASES[name].write(Path(folder)), projectors.CASES[name].parts)
    return {f"{name} vectors": projectors.sampled(vectors), f"{name} logits": logits[:, : cases.COLUMNS]}


def record_seen():
    results = {key: value for name in projectors.CASES for key, value in case_seen(name).items()}
    np.savez_compressed(projectors.RECORDING, **results)


def case_pooled(name):
    with tempfile.TemporaryDirectory() as folder:
        path = encoders.CASES[name].write(Path(folder) / "model.gguf")
        return pooled(path, encoders.SEQUENCES, ranks=name in encoders.RANKERS)


def case_logits(name):
    with tempfile.TemporaryDirectory() as folder:
        lora = cases.ADAPTERS[name].write(Path(folder) / "lora.gguf") if name in cases.ADAPTERS else None
        return logits(cases.EVERY_CASE[name].write(Path(folder) / "model.gguf"), cases.TOKENS, lora)[:, : cases.COLUMNS]


if __name__ == "__main__":
    np.savez_compressed(cases.RECORDING, **{name: case_logits(name) for name in cases.EVERY_CASE})
    np.savez_compressed(encoders.RECORDING, **{name: case_pooled(name) for name in encoders.CASES})
    record_seen()
