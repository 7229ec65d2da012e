.PHONY: pin-release

pin-release: $(ENV) ## Record what a release stores and offers in tests/released/ (ARGS=REVISION)
	$(PYTHON) -m tests.released.pin $(ARGS)
