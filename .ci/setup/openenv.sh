# A real OpenEnv server for the tests, in a venv of its own. It gets only what serving imports: not gradio.
export OPENENV_PYTHON="$PWD/.tools/openenv/bin/python"
if [ ! -e .tools/openenv/.ready ]; then
    python3 -m venv --without-pip .tools/openenv
    .venv/bin/pip --python "$OPENENV_PYTHON" install --quiet --no-compile fastapi uvicorn websockets "fastmcp>=3,<4"
    .venv/bin/pip --python "$OPENENV_PYTHON" install --quiet --no-compile --no-deps openenv==0.10.0
    touch .tools/openenv/.ready
fi
