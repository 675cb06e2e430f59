PYTHON ?= python3
VENV ?= .venv
BIN := $(VENV)/bin
# The torch that the published figures were measured with.
TORCH ?= torch==2.13.0

# Without a bytecode cache, every process that a test starts would compile its imports anew.
unexport PYTHONDONTWRITEBYTECODE

.PHONY: demo test test-all check install

demo: $(VENV)/.local  ## teach a local model to fill in bookings, and print its held-out score before and after
	$(BIN)/clawloop run examples/office/config.yaml $(ARGS)

test: $(VENV)/.dev  ## the quick tests: no model, key or network
	$(BIN)/pytest -n 2 --dist worksteal $(ARGS)

test-all: install  ## the slow tests too: real models, real benchmark packages, many processes
	$(BIN)/pytest -n 2 --dist worksteal --slow $(ARGS)

check: install  ## lint, format, types and import order
	$(BIN)/ruff check .
	$(BIN)/ruff format --check .
	$(BIN)/mypy
	$(BIN)/lint-imports

install: $(VENV)/.all

$(BIN)/pip:
	$(PYTHON) -m venv $(VENV)

$(VENV)/.dev: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet --editable ".[dev]"
	touch $@

$(VENV)/.local: pyproject.toml | $(BIN)/pip
	$(BIN)/pip install --quiet $(TORCH) --editable ".[local]"
	touch $@

# uv resolves this many packages minutes faster than pip. torch goes by pip, to honour its settings.
$(VENV)/.all: pyproject.toml $(wildcard .ci/requirements/*.txt) | $(BIN)/pip
	$(BIN)/pip install --quiet --no-compile $(TORCH) uv
	$(BIN)/uv pip install --quiet --python $(BIN)/python --editable ".[dev,local,embed,parquet,excel,hub,dask,sweep,routing,taubench,tensorboard,mlflow,wandb,waa]" \
		$(addprefix -r ,$(wildcard .ci/requirements/*.txt))
	touch $@ $(VENV)/.dev $(VENV)/.local
