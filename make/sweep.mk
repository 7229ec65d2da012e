.PHONY: sweep

sweep: $(ENV) ## Run the model test with 200 seeds on every release (docs/testing.md)
	$(PYTHON) -m scripts.sweep $(ARGS)
