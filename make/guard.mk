.PHONY: guard-values guard-releases bench-guard

guard-values: $(ENV) ## Write deploy/guard/values.yaml from the guard's source
	$(PYTHON) deploy/guard_values.py > deploy/guard/values.yaml

guard-releases: $(ENV) ## Check that the guard recognises every published Airflow wheel
	$(PYTHON) -m scripts.check_guard_releases

bench-guard: $(ENV) ## Race Airflow's clean-ups and the guard's, and time them
	$(PYTHON) -m benchmarks.clean_ups $(ARGS)
