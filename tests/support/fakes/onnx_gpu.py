"""A fake onnxruntime-gpu with CUDA but without TensorRT's libraries. It computes on the CPU."""

from edgefer.engines.onnxruntime import CPU, CUDA, TENSORRT, import_onnxruntime


def install(monkeypatch, cuda_options=("use_tf32",)):
    """Install the fake, which supports `cuda_options`. Return a list to which each model's CUDA session is added."""
    runtime = import_onnxruntime()
    cuda_sessions = []
    real_session_type = runtime.InferenceSession
    options_without_fallback = []

    class Session:
        def __init__(self, model, session_options, providers, options, **_):
            if TENSORRT in providers:
                raise RuntimeError("Please install TensorRT libraries")
            if not set(options[0]) <= set(cuda_options):
                raise RuntimeError("Unknown provider option")
            # Int8 layers need the CPU.
            if session_options in options_without_fallback and b"DequantizeLinear" in model:
                raise RuntimeError(
                    "Nodes are assigned to the CPU EP, but fallback to CPU EP has been explicitly disabled"
                )
            self.providers = providers
            self.options = options[0]
            self.batch_sizes = []
            self.cpu_session = real_session_type(model, session_options, [CPU])
            if providers == [CUDA] and isinstance(model, bytes):
                cuda_sessions.append(self)

        def __getattr__(self, name):
            return getattr(self.cpu_session, name)

        def get_providers(self):
            return self.providers

        def get_provider_options(self):
            return {CUDA: dict.fromkeys(cuda_options, "1")}

        def run(self, names, feeds):
            self.batch_sizes += map(len, feeds.values())
            return self.cpu_session.run(names, feeds)

    monkeypatch.setattr(runtime, "get_available_providers", lambda: [TENSORRT, CUDA, CPU])
    monkeypatch.setattr(runtime, "InferenceSession", Session)
    add_entry = runtime.SessionOptions.add_session_config_entry

    def add_session_config_entry(session_options, key, value):
        """The fake computes on the CPU, so `Session` enforces this one entry itself."""
        if (key, value) == ("session.disable_cpu_ep_fallback", "1"):
            options_without_fallback.append(session_options)
        else:
            add_entry(session_options, key, value)

    monkeypatch.setattr(runtime.SessionOptions, "add_session_config_entry", add_session_config_entry)
    return cuda_sessions
