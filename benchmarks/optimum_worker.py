"""Runs the ONNX and OpenVINO back ends of sentence-transformers, in the environment that `optimum_peer.py` makes.

It reads pickled commands from standard input, and answers each on standard output.
"""

import os
import pickle
import sys
import tempfile
from pathlib import Path

os.environ.update(HF_HUB_OFFLINE="1", NNCF_CI="1", ORT_DISABLE_TELEMETRY="1")
sys.modules["openvino_telemetry"] = None  # its clients then use a stub that sends nothing

_BATCH_OF_CALIBRATION = 8


def _onnx_models(source, folder, is_int8, threads, _):
    """The plain export and the optimised one, or their int8 for the instructions of this CPU."""
    import onnxruntime
    import sentence_transformers as st
    import torch

    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads = threads
    settings = {"provider": "CPUExecutionProvider", "session_options": options}

    def load(name):
        return st.SentenceTransformer(str(folder), backend="onnx", model_kwargs=settings | {"file_name": name})

    st.SentenceTransformer(source, backend="onnx", model_kwargs=settings | {"export": True}).save(str(folder))
    # O3 and O4 approximate GELU or use float16.
    st.export_optimized_onnx_model(load("onnx/model.onnx"), "O2", str(folder))
    names = ["model", "model_O2"]
    if is_int8:
        flags = "avx512_vnni" if torch.cpu.get_capabilities().get("avx512_vnni") else "avx2"
        st.export_dynamic_quantized_onnx_model(load("onnx/model.onnx"), flags, str(folder), file_suffix="int8")
        names = ["model_int8"]
    return {name: load(f"onnx/{name}.onnx") for name in names}


def _openvino_models(source, folder, is_int8, threads, calibration):
    import nncf
    import openvino
    import sentence_transformers as st

    # Left alone, OpenVINO computes in bfloat16 wherever the CPU can.
    config = {"INFERENCE_PRECISION_HINT": "f32", "INFERENCE_NUM_THREADS": threads, "PERFORMANCE_HINT": "LATENCY"}
    model = st.SentenceTransformer(source, backend="openvino", model_kwargs={"ov_config": config, "export": True})
    if not is_int8:
        return {"model": model}
    # What export_static_quantized_openvino_model does, which takes only a data set of the hub.
    model.save(str(folder))
    plain = model[0].auto_model.model
    starts = range(0, len(calibration), _BATCH_OF_CALIBRATION)
    batches = (model.preprocess(calibration[at : at + _BATCH_OF_CALIBRATION]) for at in starts)
    feeds = [{each.any_name: batch[each.any_name].numpy() for each in plain.inputs} for batch in batches]
    rounded = nncf.quantize(plain, nncf.Dataset(feeds), model_type=nncf.ModelType.TRANSFORMER, subset_size=len(feeds))
    openvino.save_model(rounded, folder / "openvino" / "openvino_model_int8.xml", compress_to_fp16=False)
    settings = {"ov_config": config, "file_name": "openvino/openvino_model_int8.xml"}
    return {"int8": st.SentenceTransformer(str(folder), backend="openvino", model_kwargs=settings)}


def main():
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # the libraries print
    import torch

    models = {}
    with tempfile.TemporaryDirectory() as root:
        while sys.stdin.buffer.peek(1):
            match pickle.load(sys.stdin.buffer):
                case "load", backend, source, is_int8, threads, calibration:
                    # The pooling is tiny, and a second pool would only spin beside the back end's.
                    torch.set_num_threads(1)
                    load = _onnx_models if backend == "onnx" else _openvino_models
                    loaded = load(source, Path(tempfile.mkdtemp(dir=root)), is_int8, threads, calibration)
                    models |= {f"{backend} {name}": each for name, each in loaded.items()}
                    answer = [f"{backend} {name}" for name in loaded]
                case "encode", name, groups, batch_size:
                    answer = [models[name].encode(each, batch_size=batch_size) for each in groups]
            pickle.dump(answer, answers)
            answers.flush()


if __name__ == "__main__":
    main()
