PYTHON ?= python3
READY := .venv/.ready
BIN := .venv/bin
TOO_OLD := "Python 3.11 or later is needed; name it, as in: make PYTHON=python3.12"
# The chapters are those of _toc.yml. Other files in notebooks/ are the reader's own.
SOURCES := solomon book tests $$($(BIN)/python -m book.tools.contents)
# Only the command line may turn the sandbox off, and not a variable of the environment.
TRUST :=
# Linux's malloc hands large blocks back to the system, so each training step must get
# its tensors' pages afresh. For the tests, have it keep up to 1 GB.
MALLOC := glibc.malloc.mmap_threshold=1000000000:glibc.malloc.trim_threshold=1000000000

.PHONY: book test chapters sync reset lab workbook judge marks env
.PHONY: test-exports test-types test-suite

book: $(READY) ## Render the chapters' stored outputs into _build/html
	$(BIN)/python -m book.tools.stamps
	$(BIN)/python -m book.tools.check
	$(BIN)/jupyter-book build . --all --warningiserror --keep-going

test: $(READY) ## Lint, check types, re-execute the chapters and run the tests
	$(BIN)/ruff check $(SOURCES)
	$(BIN)/ruff format --check $(SOURCES)
	@# The tests start many programs, and may not be allowed to keep their bytecode.
	$(BIN)/python -m compileall -q solomon book
	@$(MAKE) --no-print-directory --jobs 3 test-exports test-types test-suite

test-exports: $(READY)
	$(BIN)/python -m book.tools.check

test-types: $(READY)
	$(BIN)/mypy --platform linux

# That folder has settings for the garbage collector, which Python reads as it starts.
test-suite: export PYTHONPATH := $(CURDIR)/tests/startup$(if $(PYTHONPATH),:$(PYTHONPATH))
test-suite: $(READY)
	@# One process to a core, each with one thread, so that they do not compete.
	OMP_NUM_THREADS=1 GLIBC_TUNABLES=$(MALLOC) $(BIN)/pytest -n auto --maxprocesses 4 --dist loadfile

chapters: $(READY) ## After an edit: sync the pairs, export, and run them (ONLY=03)
	$(BIN)/python -m book.tools.refresh $(ONLY)

sync: $(READY) ## After an edit to prose: sync the pairs and export, but run nothing
	$(BIN)/python -m book.tools.refresh --no-run

reset: $(READY) ## Restore a chapter, and keep your version in my_chapters (ONLY=04)
	@$(BIN)/python -m book.tools.reset $(ONLY) $(if $(FROM),--from "$(FROM)")

lab: $(READY) ## Open the chapters in JupyterLab (OPTIONS=--no-browser)
	$(BIN)/python -m book.tools.lab $(OPTIONS)

workbook: $(READY) ## Make the notebooks in which you write the model yourself
	@$(BIN)/python -m book.workbook

judge: $(READY) ## Judge the GPT that you have written in workbook/my_gpt.py
	@$(BIN)/python -m book.workbook.blank

marks: $(READY) ## Mark workbooks (FOLDER=handed_in DUE=1 CSV=marks.csv; TRUST=1 for no sandbox)
	@$(BIN)/python -m book.workbook.marks "$(FOLDER)" $(if $(DUE),--due "$(DUE)") $(if $(CSV),--csv "$(CSV)") $(if $(filter 1,$(TRUST)),--trust)

env: $(READY) ## Only make the environment

$(READY): requirements.txt pyproject.toml
	@test -e $@ || $(PYTHON) -c 'import sys; sys.version_info >= (3, 11) or sys.exit($(TOO_OLD))'
	@# An unfinished environment that another Python made is of no use.
	test -e $@ || test "$$($(BIN)/python -V 2>&1)" = "$$($(PYTHON) -V)" || $(PYTHON) -m venv --clear .venv
	$(BIN)/pip install --quiet --no-compile -r requirements.txt -e .
	@# pip would compile on one core. Like pip, pass over files meant for a later Python.
	$(BIN)/python -m compileall -qq -j 0 .venv/lib || true
	touch $@
