PYTHON ?= python3
BIN := .venv/bin

.PHONY: demo test lint record schema benchmark

demo: .venv/requirements.done
	$(BIN)/cot demo

test: .venv/requirements-dev.done
	OMP_NUM_THREADS=1 $(BIN)/pytest -n auto --maxprocesses 4

lint: .venv/requirements-dev.done
	$(BIN)/ruff format --check .
	$(BIN)/ruff check .
	$(BIN)/mypy

# Asks real Caffe again for every recorded answer.
record: .venv/requirements-dev.done
	test -x "$(COT_REFERENCE)/bin/caffe"
	test -x "$(COT_OPENCV4)/bin/python"
	rm -f tests/recordings/*.npz
	$(BIN)/pytest --record

schema: .venv/requirements-dev.done
	$(BIN)/python -m grpc_tools.protoc -Icaffe_on_torch/proto \
		--descriptor_set_out=caffe_on_torch/proto/caffe.desc caffe.proto forks.proto

benchmark: .venv/requirements-dev.done
	$(BIN)/python -m benchmarks

.venv/%.done: %.txt requirements.txt pyproject.toml
	test -x $(BIN)/python || $(PYTHON) -m venv .venv
	$(BIN)/python -m pip install --quiet -r $< -e .
	touch $@
