# The SDKs of examples/sdks, with what clawloop needs, in a venv of their own: they pin packages differently.
export AGENT_SDKS_PYTHON="$PWD/.tools/agent-sdks/bin/python"
if [ ! -e .tools/agent-sdks/.ready ]; then
    python3 -m venv --without-pip .tools/agent-sdks
    .venv/bin/uv pip install --quiet --python "$AGENT_SDKS_PYTHON" -r pyproject.toml \
        openai-agents==0.30.0 langgraph==1.3.6 langchain-openai==1.8.11 "pydantic-ai-slim[openai]==2.85.0"
    touch .tools/agent-sdks/.ready
fi
